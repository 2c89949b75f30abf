"""Copying a run's code as it is at submit, so that later edits do not reach a queued job."""

import importlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..base import site
from ..base.errors import LaunchError
from ..base.files import write_json
from ..plugins import LANES, installed
from ..software.packages import inspect_software
from ..spec.schema import Task
from .digests import Digests
from .environments import Scripts, left_out_environments
from .git import GitFailed, try_git
from .home import Home
from .records import Snapshot
from .repository import copy_repository
from .runs import Run
from .seals import files_in

MOST_MIB = 1024

# Left out even where nothing ignores them.
_NEVER = (".git", ".venv", "__pycache__")
_EARLIER = "snapshot-"


def take_snapshot(run: Run, tasks: Sequence[Task], *, shares_files: bool, notify: Callable[[str], None]) -> Snapshot:
    """Without `shares_files`, inputs outside the code get a place under `inputs/`, which the backend fills."""
    here = Path.cwd()
    root = Path(top.strip()) if (top := try_git(here, "rev-parse", "--show-toplevel")) else here
    copies = _Copies(root, run.folder / "code", run.home, shares_files)
    _copy_project(root, copies.code, run.home.path.resolve())
    directory = copies.code / here.relative_to(root)
    directory.mkdir(parents=True, exist_ok=True)
    copy_packages({task.lane for task in tasks if task.lane}, run.folder / "packages")
    with site.section("cards") as cards:
        write_json(run.folder / "site.json", {"cards": cards})
    for name in sorted({name for task in tasks for name in task.files}):
        copies.place_input(name)
    for word, is_program in {(word, index == 0) for task in tasks for index, word in enumerate(task.command)}:
        copies.place_word(word, is_program=is_program)
    for folder in {task.options.cwd for task in tasks if task.options.cwd}:
        copies.place_working_folder(folder)
    scripts, environments = Scripts(tasks, here, root), [*left_out_environments(root, copies.code, run.home.path)]
    used = list(filter(scripts.mention, environments))
    # This comes before the environments are linked, or their own packages would count as the project's.
    importable = [
        copy for folder in _import_folders(tasks, used, run.home) if (copy := copies.of(folder)) and copy.is_dir()
    ]
    sourced = [path for path in sorted(scripts.sourced()) if not any(map(path.is_relative_to, environments))]
    for path in filter(copies.lacks, [*(environments if shares_files else used), *sourced]):
        if shares_files:
            copies.link(path)
        else:
            notify(f"warning: {_not_sent(path.relative_to(root), is_environment=path in environments)}")
    _copy_repositories(root, copies.code, notify, shares_files=shares_files)
    return Snapshot(
        directory=copies.stored(directory),
        root=str(root),
        moved=copies.moved,
        python_path=tuple(dict.fromkeys(map(copies.stored, importable))),
        is_sent=not shares_files,
    )


@contextmanager
def replacing_snapshot(run: Run) -> Iterator[None]:
    """For a block that takes a new snapshot. The earlier one stays beside it, and comes back if the block fails."""
    earlier = run.folder / f"{_EARLIER}{len(_earlier_snapshots(run)) + 1}"
    taken = (run.folder / "site.json").stat().st_mtime if (run.folder / "site.json").exists() else 0
    earlier.mkdir()
    names = [name for name in ("code", "packages") if (run.folder / name).exists()]
    for name in names:
        (run.folder / name).rename(earlier / name)
    try:
        yield
    except BaseException:
        for name in names:
            shutil.rmtree(run.folder / name, ignore_errors=True)
            (earlier / name).rename(run.folder / name)
        earlier.rmdir()
        raise
    # What the jobs wrote into their working folder may be a checkpoint. It changed after site.json was written,
    # as the rename below makes it do again, and the project's files were copied before that.
    for name, status in _own_files(earlier / "code"):
        if status.st_ctime > taken and not os.path.lexists(kept := run.folder / "code" / name):
            with suppress(FileExistsError, NotADirectoryError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                if kept.parent.resolve().is_relative_to(run.folder.resolve()):
                    (earlier / "code" / name).rename(kept)


def _earlier_snapshots(run: Run) -> list[Path]:
    return sorted(run.folder.glob(f"{_EARLIER}*"), key=lambda folder: (len(folder.name), folder.name))


def _own_files(folder: Path) -> list[tuple[str, os.stat_result]]:
    """Those of a snapshot, without its links and its git repository."""
    files = files_in(folder) if folder.is_dir() else ()
    return [(name, status) for name, status in files if stat.S_ISREG(status.st_mode) and ".git" not in Path(name).parts]


def removed_since_last_snapshot(run: Run) -> list[Path]:
    """The files that the snapshot before this one had, and this one lacks, by the paths that they had."""
    names = (name for folder in _earlier_snapshots(run)[-1:] for name, _ in _own_files(folder))
    return [run.folder / name for name in names if not os.path.lexists(run.folder / name)]


class _Copies:
    """Works out where a job finds each path that its task names."""

    def __init__(self, root: Path, code: Path, home: Home, shares_files: bool) -> None:
        self.code = code
        self.moved: dict[str, str] = {}
        self._root, self._home, self._shares_files, self._digests = root, home, shares_files, Digests(home)

    def of(self, path: Path) -> Path | None:
        path = Path(os.path.normpath(path))
        return self.code / path.relative_to(self._root) if path.is_relative_to(self._root) else None

    def stored(self, path: Path) -> str:
        return str(path.relative_to(self._home.path))

    def lacks(self, path: Path) -> bool:
        """Whether a path of the project leads nowhere in the copy, and is not behind a link there."""
        copy = self.code / path.relative_to(self._root)
        return not os.path.lexists(copy) and copy.resolve().is_relative_to(self.code.resolve())

    def link(self, path: Path) -> None:
        copy = self.code / path.relative_to(self._root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.symlink_to(path)

    def place_input(self, name: str) -> None:
        original, copy = Path(name), self.of(Path(name))
        # Behind a link that leaves the copy lie the originals, which must not be touched.
        if copy is not None and not copy.resolve().is_relative_to(self.code.resolve()):
            copy = None
        if copy is not None and copy.exists() and self._digests.of(copy) == self._digests.of(original):
            self.moved[name] = self.stored(copy)
            return
        if not self._shares_files:
            self.moved[name] = f"inputs/{self._digests.of(original)}/{original.name}"
        if copy is not None:
            if self._shares_files:
                self.moved[name] = self.stored(copy)
            self._link_ignored(original, copy, original if self._shares_files else self._home.path / self.moved[name])

    def _link_ignored(self, original: Path, copy: Path, target: Path) -> None:
        """Links the git-ignored parts of an input into the copy, so that a command finds them by the same path."""
        if original.name in _NEVER or original == self._home.path or copy.is_symlink():
            return
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(target if self._shares_files else os.path.relpath(target, copy.parent))
        elif copy.is_dir():
            for child in original.iterdir():
                self._link_ignored(child, copy / child.name, target / child.name)

    def place_working_folder(self, name: str) -> None:
        """One in the project has a copy, even if it holds no file that the snapshot takes. Any other stays as it is."""
        if name.startswith("/") and (copy := self.of(Path(name))) is not None:
            if Path(name).is_dir() and not os.path.lexists(copy):
                copy.mkdir(parents=True)
                # An empty folder would not be sent.
                (copy / ".keep").touch()
            self.moved[name] = self.stored(copy)

    def place_word(self, word: str, *, is_program: bool) -> None:
        """Redirects a word of a command that is a path, if it would not lead to the same file from the copy."""
        if word in self.moved or "/" not in word or not os.path.exists(word):  # noqa: PTH110 (a word may be too long)
            return
        path = Path(word).absolute()
        copy = self.of(path)
        if Path(word).is_absolute():
            if copy is not None and copy.is_file():
                self.moved[word] = self.stored(copy)
        # Such as ../data or .venv/bin/python, which would lead nowhere from the copy.
        elif copy is None or (is_program and not copy.exists()):
            place = self.moved.get(str(path), str(path) if self._shares_files else None)
            if place is not None:
                self.moved[word] = place


def _not_sent(path: Path, *, is_environment: bool) -> str:
    if is_environment:
        return (
            f"a command uses the environment {path}, which is not sent with the code, so the job has another "
            "Python in its place. List the packages that it needs in the step's `requirements`."
        )
    return (
        f"a command sources {path}, which git ignores and so is not sent with the code. "
        "Name it in the step's `inputs`, or its variables in `env` or `secrets`."
    )


def _copy_repositories(root: Path, code: Path, notify: Callable[[str], None], *, shares_files: bool) -> None:
    """The project's repository and those inside it, such as submodules, the innermost first."""
    for copy in [folder for folder, _, _ in code.walk(top_down=False)]:
        if ((original := root / copy.relative_to(code)) / ".git").exists():
            try:
                copy_repository(original, copy, shares_files=shares_files)
            except GitFailed as error:
                shutil.rmtree(copy / ".git", ignore_errors=True)
                notify(f"warning: the job gets the files of {original} without their git repository ({error}).")


def _import_folders(tasks: Sequence[Task], environments: Sequence[Path], home: Home) -> Iterator[Path]:
    """The folders on the commands' Python paths. An editable install would be imported from the originals."""
    on_host = (task for task in tasks if task.command and not (task.environment or task.options.image))
    environments = [*environments, *{home.environments / task.environment for task in tasks if task.environment}]
    commands = {(task.command[:3], task.options.python) for task in on_host}
    pythons = filter(Path.exists, (environment / "bin/python" for environment in environments))
    for command, python in commands | {((str(python),), None) for python in pythons}:
        yield from map(Path, inspect_software(command, os.environ, python=python).search_path)


def _project_files(root: Path) -> Iterator[Path]:
    """Tracked and untracked, and not ignored. A folder that is no repository has its .gitignore files read too."""
    never = [f"--exclude={name}" for name in _NEVER]
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard", *never]
    names = try_git(root, *listing) if (root / ".git").exists() else None
    if names is None:
        with tempfile.TemporaryDirectory() as empty:
            try_git(root, "init", "--quiet", "--bare", empty)
            names = try_git(root, f"--git-dir={empty}", "--work-tree=.", *listing)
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


def upgrade_launcher(run: Run) -> None:
    """A queued job runs the snapshot's copy of the launcher, which has to read what this release writes."""
    copy = run.folder / "packages/launcher"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(Path(__file__).parents[1], copy, ignore=shutil.ignore_patterns(*_NEVER))


def copy_packages(lanes: Iterable[str], packages: Path) -> None:
    """Copies the launcher and the lanes' packages, with the entry points by which the launcher finds the lanes."""
    from importlib.metadata import distribution  # A local run is spared its 15 ms.

    points = [installed(LANES)[lane] for lane in lanes]
    packages.mkdir()
    for name in {"launcher", *(point.module.partition(".")[0] for point in points)}:
        module = importlib.import_module(name)
        for folder in filter(os.path.isdir, getattr(module, "__path__", ())):
            shutil.copytree(folder, packages / name, ignore=shutil.ignore_patterns(*_NEVER), dirs_exist_ok=True)
        if not hasattr(module, "__path__"):
            shutil.copy2(str(module.__file__), packages)
    found = [distribution("launch"), *(point.dist for point in points if point.dist)]
    for each in found:
        metadata = packages / f"{each.name.replace('-', '_')}-{each.version}.dist-info"
        metadata.mkdir(exist_ok=True)
        for name in ("METADATA", "entry_points.txt"):
            (metadata / name).write_text(each.read_text(name) or each.read_text("PKG-INFO") or "")
