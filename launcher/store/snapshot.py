"""Copying a run's code as it is at submit, so that later edits do not reach a queued job."""

import importlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import Distribution, distribution
from pathlib import Path

from .. import site
from ..errors import LaunchError
from ..hardware.software import inspect_software
from ..plugins import LANES, installed
from ..spec.schema import Task
from .digests import Digests
from .files import write_json
from .records import Snapshot
from .runs import Run

MOST_MIB = 1024

_GIT_SECONDS = 120
# Left out even where nothing ignores them.
_NEVER = (".git", ".venv", "__pycache__")


def take_snapshot(run: Run, tasks: Sequence[Task], *, shares_files: bool) -> Snapshot:
    """Without `shares_files`, inputs outside the code get a place under `inputs/`, which the backend fills."""
    here = Path.cwd()
    root = Path(top.strip()) if (top := _git(here, "rev-parse", "--show-toplevel")) else here
    code = run.folder / "code"
    _copy_project(root, code, run.home.path.resolve())
    (code / here.relative_to(root)).mkdir(parents=True, exist_ok=True)
    _copy_packages({task.lane for task in tasks if task.lane}, run.folder / "packages")
    with site.section("cards") as cards:
        write_json(run.folder / "site.json", {"cards": cards})

    def copy_of(path: Path) -> Path | None:
        path = Path(os.path.normpath(path))
        return code / path.relative_to(root) if path.is_relative_to(root) else None

    def stored(path: Path) -> str:
        return str(path.relative_to(run.home.path))

    digests, moved = Digests(run.home), {}
    for name in sorted({name for task in tasks for name in task.files}):
        copy = copy_of(Path(name))
        if (
            copy is not None
            and copy.exists()
            and copy.resolve().is_relative_to(code.resolve())
            and digests.of(copy) == digests.of(Path(name))
        ):
            moved[name] = stored(copy)
            continue
        if not shares_files:
            moved[name] = f"inputs/{digests.of(Path(name))}/{Path(name).name}"
        # An ignored input stays within a command's reach, by the same relative path. Behind a link lie the originals.
        if copy is not None and copy != code and not any(map(Path.is_symlink, copy.parents[: -len(code.parts)])):
            _link(copy, Path(name) if shares_files else Path(os.path.relpath(run.home.path / moved[name], copy.parent)))
    for word in {word for task in tasks for word in task.command if word.startswith(f"{root}/")} - moved.keys():
        if (copy := copy_of(Path(word))) and copy.is_file():
            moved[word] = stored(copy)
    for program in {task.command[0] for task in tasks if task.command and "/" in task.command[0]} - moved.keys():
        # Such as .venv/bin/python, which is not copied.
        if shares_files and Path(program).exists() and not (code / here.relative_to(root) / program).exists():
            moved[program] = str(here / program)
    importable = [copy for folder in _import_folders(tasks) if (copy := copy_of(folder)) and copy.is_dir()]
    return Snapshot(
        directory=stored(code / here.relative_to(root)),
        root=str(root),
        moved=moved,
        python_path=tuple(dict.fromkeys(map(stored, importable))),
    )


def _link(copy: Path, target: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if copy.is_dir() and not copy.is_symlink():
        shutil.rmtree(copy)
    copy.unlink(missing_ok=True)
    copy.symlink_to(target)


def _import_folders(tasks: Sequence[Task]) -> Iterator[Path]:
    """A project that is installed as editable would be imported from the originals."""
    for command, python in {(task.command[:3], task.options.python) for task in tasks if task.command}:
        yield from map(Path, inspect_software(command, os.environ, python=python).search_path)


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=_GIT_SECONDS, check=False)
    except FileNotFoundError:
        raise LaunchError("git is needed to tell which files are ignored, and it is not installed.") from None
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"git took {_GIT_SECONDS} seconds over {folder}. Run launch from the project's folder."
        ) from None
    return os.fsdecode(result.stdout) if result.returncode == 0 else None


def _project_files(root: Path) -> Iterator[Path]:
    """Tracked and untracked, and not ignored. A folder that is no repository has its .gitignore files read too."""
    listing = [
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
        *(f"--exclude={name}" for name in _NEVER),
    ]
    names = _git(root, *listing) if (root / ".git").exists() else None
    if names is None:
        with tempfile.TemporaryDirectory() as empty:
            _git(root, "init", "--quiet", "--bare", empty)
            names = _git(root, f"--git-dir={empty}", "--work-tree=.", *listing)
    if names is None:
        raise LaunchError(f"git cannot list the files of {root}. Run `git ls-files` there to see why.")
    for path in (root / name for name in dict.fromkeys(filter(None, names.split("\0")))):
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield from _project_files(path)


def _copy_project(root: Path, code: Path, home: Path) -> None:
    sizes = {path: path.lstat().st_size for path in _project_files(root) if not path.is_relative_to(home)}
    if (mib := sum(sizes.values()) // 2**20) > MOST_MIB:
        raise LaunchError(
            f"the code in {root} is {mib} MiB, and a snapshot may be {MOST_MIB}. The largest file is "
            f"{max(sizes, key=sizes.__getitem__)}. Put data in .gitignore, and name it in a step's `inputs`."
        )
    for path in sizes:
        copy = code / path.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_symlink():
            shutil.copy2(path, copy)
        elif (target := path.resolve()).is_relative_to(root):
            copy.symlink_to(os.path.relpath(target, path.parent))
        else:
            copy.symlink_to(target)


def _copy_packages(lanes: Iterable[str], packages: Path) -> None:
    """The launcher and the lanes, with the metadata by which the one finds the others."""
    points = [installed(LANES)[lane] for lane in lanes]
    packages.mkdir()
    for name in {"launcher", *(point.module.partition(".")[0] for point in points)}:
        module = importlib.import_module(name)
        for folder in filter(os.path.isdir, getattr(module, "__path__", ())):
            shutil.copytree(folder, packages / name, ignore=shutil.ignore_patterns(*_NEVER), dirs_exist_ok=True)
        if not hasattr(module, "__path__"):
            shutil.copy2(str(module.__file__), packages)
    found: list[Distribution] = [distribution("launch"), *(point.dist for point in points if point.dist)]
    for each in found:
        metadata = packages / f"{each.name.replace('-', '_')}-{each.version}.dist-info"
        metadata.mkdir(exist_ok=True)
        for name in ("METADATA", "entry_points.txt"):
            (metadata / name).write_text(each.read_text(name) or each.read_text("PKG-INFO") or "")
