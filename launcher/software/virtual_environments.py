"""Building a virtual environment with uv, once."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from ..base.errors import LaunchError, Refusal
from ..base.files import try_lock, write_text
from .requirements import Requirements, read_requirements

# Written last. It holds the environment's own path, since the scripts in one that was moved lead to its old place.
_BUILT = "built-at"
# What was installed, as `uv pip freeze` prints it.
RESOLVED = "resolved.txt"
_LONGEST_ERROR = 1500


def is_built(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _BUILT).read_text() == str(folder.resolve()) and (folder / "bin/python").exists()
    return False


def build(
    folder: Path,
    requirements: Requirements,
    directory: Path,
    notify: Callable[[str], None],
    *,
    python: str | None = None,
    has_locks: bool = True,
) -> None:
    """Does nothing if it is built. Relative paths start from `directory`. `python` is a path, a name or a version."""
    if is_built(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (has_locks and try_lock(folder.with_name(f"{folder.name}.lock"), wait=True)) or nullcontext():
        if is_built(folder):
            return
        notify(f"Building the environment {folder.name} with uv")
        shutil.rmtree(folder, ignore_errors=True)
        try:
            _install(folder, requirements, directory, python)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def _install(folder: Path, requirements: Requirements, directory: Path, python: str | None) -> None:
    base = os.path.expanduser(python) if python else _default_python(requirements, directory)  # noqa: PTH111
    _uv(["venv", "--no-project", "--python", base, str(folder)], directory)
    within = ["--python", str(folder / "bin/python")]
    source, lines = (requirements, "") if isinstance(requirements, str) else ("-", "\n".join(requirements))
    _uv(["pip", "install", *within, "--requirements", source], directory, lines)
    (folder / RESOLVED).write_text(_uv(["pip", "freeze", *within], directory))
    write_text(folder / _BUILT, str(folder.resolve()))


def _default_python(requirements: Requirements, directory: Path) -> str:
    """The launcher's own, which is sure to be there, unless the requirements rule its version out."""
    from packaging.specifiers import SpecifierSet  # A run with no requirements starts sooner without it.

    try:
        versions = ",".join(read_requirements(requirements, directory).python_versions)
        return sys.executable if platform.python_version() in SpecifierSet(versions) else versions
    except ValueError as error:
        raise LaunchError(str(error)) from None


def _uv(arguments: Sequence[str], directory: Path, standard_input: str = "") -> str:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--color=never", "--no-progress", *arguments]
    result = subprocess.run(
        command, cwd=directory, input=standard_input, capture_output=True, errors="replace", check=False
    )
    if result.returncode:
        # uv draws a tree around the causes of an error.
        said = " ".join(word for word in result.stderr.split() if word.isascii() or word[0].isalnum())
        said = said.partition("error: ")[2] or said
        raise Refusal(f"uv cannot build the environment: {said[-_LONGEST_ERROR:].rstrip('.')}.")
    return result.stdout
