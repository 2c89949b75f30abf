"""A step's `requirements`, which uv reads, and the local files that they lead to."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import field
from pathlib import Path

from ..base.frozen import frozen
from ..base.text import decode

# Lines of a requirements file, or the path of such a file, a pyproject.toml or a script with inline metadata.
type Requirements = tuple[str, ...] | str

_SCRIPT_METADATA = re.compile(r"^# /// script\s*$(.*?)^# ///\s*$", re.M | re.S)
_COMMENT = re.compile(r"(^|\s)#.*", re.M)
_OPTION = re.compile(r"(?:(--[\w-]+)[= ]\s*|(-[a-z])\s*)?(?:[\w.\[\], -]+@\s*)?(?:file:(?://)?)?(.*)")
_INCLUDES = ("-r", "--requirement", "-c", "--constraint")
_EDITABLE = ("-e", "--editable")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


@frozen
class Declared:
    """All that decides what is installed, other than the package index."""

    texts: list[str] = field(default_factory=list)
    # The files with those texts. Only the part of a script that declares its packages counts.
    lists: list[Path] = field(default_factory=list)
    # Wheels and archives, and folders of them.
    archives: list[Path] = field(default_factory=list)
    # Source folders. What is installed from an editable one does not depend on its code.
    projects: list[Path] = field(default_factory=list)
    editable: list[Path] = field(default_factory=list)
    # The `requires-python` of a script or a pyproject.toml, if it has one.
    python_versions: list[str] = field(default_factory=list)


def read_requirements(requirements: Requirements, directory: Path) -> Declared:
    """Relative paths start from `directory`. Raises `ValueError`, with the fix, for a file that declares nothing."""
    declared = Declared()
    if isinstance(requirements, tuple):
        _read_lines("\n".join(requirements), directory, directory, declared)
    elif not (path := directory / requirements).is_file():
        raise ValueError(f"there is no file {path}. To name packages, write a list, as in [numpy, 'torch>=2'].")
    elif path.suffix in (".toml", ".py"):
        _read_table(path, declared)
    else:
        _read_list(path, directory, declared)
    return declared


def project_files(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, (folder / name for name in _PROJECT_FILES))


def _read_list(path: Path, directory: Path, declared: Declared) -> None:
    if path not in declared.lists:
        declared.lists.append(path)
        _read_lines(decode(path.read_bytes()), path.parent, directory, declared)


def _read_lines(text: str, folder: Path, directory: Path, declared: Declared) -> None:
    """As with pip, a list is included from beside the list that names it, and a package from the working folder."""
    lines = list(filter(None, map(str.strip, _COMMENT.sub("", text).splitlines())))
    declared.texts.append("\n".join(lines))
    for match in filter(None, map(_OPTION.fullmatch, lines)):
        option, name = match[1] or match[2], re.sub(r"(\[[\w, -]*\])?\s*(;.*|--hash.*|\\)?$", "", match[3])
        if "://" in name or "$" in name:
            continue
        if option in _INCLUDES:
            if not (path := _path(folder, name)).is_file():
                raise ValueError(f"there is no file {path}, which `{match[0]}` names. Correct that line.")
            _read_list(path, directory, declared)
        elif option in ("-f", "--find-links"):
            declared.archives.extend([*filter(Path.exists, (_path(folder, name), _path(directory, name)))][:1])
        elif option in _EDITABLE or (not option and ("/" in name or name[:1] == "." or name.endswith(_ARCHIVES))):
            _add_package(_path(directory, name), declared, is_editable=option in _EDITABLE)


def _read_table(path: Path, declared: Declared) -> None:
    text = decode(path.read_bytes())
    if path.suffix == ".py":
        if not (metadata := _SCRIPT_METADATA.search(text)):
            raise ValueError(f"{path} has no `# /// script` block. Add one, as `uv add --script` does.")
        text = re.sub(r"^# ?", "", metadata[1], flags=re.M)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} holds TOML that is not valid: {error}. Correct it.") from None
    declared.lists.append(path)
    declared.texts.append(repr(table))
    project = table.get("project", table)
    if "requires-python" in project:
        declared.python_versions.append(str(project["requires-python"]))
    for sources in table.get("tool", {}).get("uv", {}).get("sources", {}).values():
        for source in sources if isinstance(sources, list) else [sources]:
            if isinstance(source, dict) and "path" in source:
                _add_package(_path(path.parent, source["path"]), declared, is_editable=bool(source.get("editable")))
    # A project may take its dependencies from a requirements file.
    dynamic = table.get("tool", {}).get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file", [])
    for listed in filter(Path.is_file, map(path.parent.joinpath, [dynamic] if isinstance(dynamic, str) else dynamic)):
        _read_list(listed, path.parent, declared)


def _add_package(path: Path, declared: Declared, *, is_editable: bool) -> None:
    """A path that is not here may be on the machine that builds the environment. If not, uv says so there."""
    if path.is_file():
        declared.archives.append(path)
    elif path.is_dir():
        (declared.editable if is_editable else declared.projects).append(path)


def _path(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(name)))  # noqa: PTH111 (this one never raises)
