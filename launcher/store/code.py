"""The code of a run's tasks: which files each task counts, and what they held when the run was submitted."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from ..base.errors import BadValue, LaunchError
from ..base.files import write_text
from ..spec.schema import Task
from .digests import Digests, Stamp, stamp_of
from .home import Home
from .lane_code import lane_files
from .project import Project, TooManyFiles, editable_folders, is_source
from .runs import Run

FORMAT = 1

_FILE = "code.json"
_LANE_PREFIX = "lane:"
# Of a command that is not cached, larger files are not even watched for changes, since they would have to be hashed.
_LARGEST_WATCHED_BYTES = 2**20

type Patterns = tuple[str, ...]


class CodeFile(NamedTuple):
    # Absolute, or from the state folder if it is a snapshot's copy.
    location: str
    stamp: Stamp | None
    digest: str


@dataclass(kw_only=True)
class Code:
    format: int = FORMAT
    # By the name under which a key has the file.
    files: dict[str, CodeFile] = field(default_factory=dict)
    # Lists of those names. Most tasks share their largest group.
    groups: list[list[str]] = field(default_factory=list)
    # By task id, the indices of its groups. A command whose code could not be listed has no entry.
    groups_of: dict[str, list[int]] = field(default_factory=dict)
    # The digests when the run was first submitted, of the files that differed by the time of a resume.
    first_digests: dict[str, str] = field(default_factory=dict)
    # What `Project.learn_results` needs after the run, or None if the project was not listed.
    before_run: dict[str, list[str]] | None = None

    @classmethod
    def read(cls, run: Run) -> Self:
        """A run of the first release has no record of its code, and one that is damaged counts as none."""
        return cls.stored(run) or cls()

    @classmethod
    def stored(cls, run: Run) -> Self | None:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            fields = json.loads((run.folder / _FILE).read_bytes())
            if fields["format"] > FORMAT:
                raise LaunchError(f"{run.folder / _FILE} was written by a newer release. Upgrade launch.")
            stored = fields["files"].items()
            files = {name: CodeFile(at, stamp and tuple(stamp), digest) for name, (at, stamp, digest) in stored}
            return cls(**fields | {"files": files})
        return None

    def write(self, run: Run) -> None:
        write_text(run.folder / _FILE, json.dumps(vars(self)))

    def current(self, group: int, home: Home, digests: Digests) -> dict[str, str]:
        """The digest that each file of a group has now. Only files whose stamp has changed are read."""
        return {name: self._current(name, home, digests) for name in self.groups[group]}

    def _current(self, name: str, home: Home, digests: Digests) -> str:
        location, stamp, digest = self.files[name]
        if (now := stamp_of(path := os.path.join(home.path, location))) is None:  # noqa: PTH118 (this is a hot loop)
            return "missing"
        return digest if now == stamp else digests.of(Path(path))

    def renew_stamps(self, home: Home) -> None:
        """For copies that were sent to another machine, where each task would otherwise hash them all again."""
        digests = Digests(home)
        for name, file in self.files.items():
            if not file.location.startswith("/") and self._current(name, home, digests) == file.digest:
                self.files[name] = file._replace(stamp=stamp_of(str(home.path / file.location)))

    def locations(self, task_id: str, home: Home) -> list[str]:
        names = (name for group in self.groups_of.get(task_id, ()) for name in self.groups[group])
        return [os.path.join(home.path, self.files[name].location) for name in names]  # noqa: PTH118

    def edited(self, task_id: str, home: Home) -> list[str]:
        """The task's files that differ from what they were at any submission of the run."""
        digests = Digests(home)
        now = (pair for group in self.groups_of.get(task_id, ()) for pair in self.current(group, home, digests).items())
        return [name for name, digest in now if name in self.first_digests or digest != self.files[name].digest]

    def continue_from(self, earlier: "Code") -> None:
        """For a resume, which runs today's code."""
        changed = (name for name, old in earlier.files.items() if self.files.get(name, old).digest != old.digest)
        self.first_digests = {name: earlier.files[name].digest for name in changed} | earlier.first_digests

    def differences_from(self, earlier: "Code") -> list[str]:
        """The names of the files that were edited, added or removed. If nothing was listed then, none is known."""
        before, now = ({name: file.digest for name, file in each.files.items()} for each in (earlier, self))
        return [name for name in before | now if before and before.get(name) != now.get(name)]

    def move_to_snapshot(self, run: Run, root: Path, *, shares_files: bool) -> None:
        """Points each file at its copy, which is what the job will run. A file with no copy is used where it is."""
        digests = Digests(run.home)
        for name, (location, _, _) in self.files.items():
            if name.startswith(_LANE_PREFIX):
                copy = run.folder / "packages" / name.removeprefix(_LANE_PREFIX)
            else:
                copy = run.folder / "code" / os.path.relpath(location, root)
            if (name.startswith(_LANE_PREFIX) or Path(location).is_relative_to(root)) and copy.is_file():
                self.files[name] = CodeFile(str(copy.relative_to(run.home.path)), stamp_of(str(copy)), digests.of(copy))
        if not shares_files:
            copied = {name for name, file in self.files.items() if not file.location.startswith("/")}
            self.groups = [[name for name in group if name in copied] for group in self.groups]
        # Jobs write into the copy, and so leave nothing in the project.
        self.before_run = None


class CodeLister:
    """Builds the `Code` of a job, a task at a time."""

    def __init__(self, directory: Path, home: Home, digests: Digests) -> None:
        self.code = Code()
        # Why some commands' code could not be listed.
        self.problem: str | None = None
        self._project, self._digests = Project(directory, home), digests
        self._group_indices: dict[object, int] = {}
        self._named: dict[str, None] = {}
        self._shared_files, self._excluded = cache(self._list_shared_files), cache(self._list_excluded)

    def add_lane(self, task: Task) -> None:
        files = ((_LANE_PREFIX + name, str(path)) for name, path in lane_files(str(task.lane)).items())
        self.code.groups_of[task.id] = [self._group(task.lane, files, is_keyed=True)]

    def add_command(self, task: Task, search_path: Sequence[str], *, is_keyed: bool) -> None:
        """`search_path` is that of its Python. If the task is not keyed, its files are only watched for changes."""
        project, patterns = self._project, task.code or ()
        is_default = task.code is None or (bool(patterns) and all(pattern.startswith("!") for pattern in patterns))
        try:
            shared = self._shared_files(patterns, tuple(search_path), is_default)
            excluded = self._excluded(patterns)
        except TooManyFiles as error:
            self.problem = str(error)
            return
        groups = [self._group((patterns, is_default, is_keyed, *search_path), shared, is_keyed=is_keyed)]
        if is_default:
            self._named |= dict.fromkeys(named := project.named_by(task.command, task.options.cwd))
            if paths := [path for path in project.existing(named) if path not in excluded]:
                groups.append(self._group((is_keyed, *paths), map(self._with_name, paths), is_keyed=is_keyed))
        self.code.groups_of[task.id] = groups

    def _list_shared_files(self, patterns: Patterns, search_path: Patterns, is_default: bool) -> list[tuple[str, str]]:
        project, paths = self._project, []
        if is_default:
            outside = (folder for folder in editable_folders(search_path) if not folder.is_relative_to(project.root))
            paths = [*project.files, *(path for folder in outside for path in project.library_files(folder))]
        for pattern in (pattern for pattern in patterns if not pattern.startswith("!")):
            if not (matches := project.matching(pattern)):
                raise BadValue(("code",), f"{pattern!r} matches no file in {project.directory}. Correct it.")
            paths += matches
        return [self._with_name(path) for path in paths if path not in self._excluded(patterns)]

    def _list_excluded(self, patterns: Patterns) -> set[str]:
        return {path for pattern in patterns if pattern.startswith("!") for path in self._project.matching(pattern[1:])}

    def finish(self) -> Code:
        project = self._project
        if self._named and self.problem is None:
            present = [*project.candidates, *filter(os.path.isfile, self._named)]
            self.code.before_run = {
                "counted": [path for path in present if not project.is_result(path)],
                "results": list(filter(project.is_result, present)),
                "named": list(self._named),
            }
        return self.code

    def _with_name(self, path: str) -> tuple[str, str]:
        return path.removeprefix(f"{self._project.root}/"), path

    def _group(self, kind: object, files: Iterable[tuple[str, str]], *, is_keyed: bool) -> int:
        if kind not in self._group_indices:
            names = []
            for name, path in files:
                stamp = stamp_of(path)
                if stamp and (is_keyed or stamp[0] <= _LARGEST_WATCHED_BYTES) and os.access(path, os.R_OK):
                    self.code.files[name] = CodeFile(path, stamp, self._digests.of(Path(path)))
                    names.append(name)
            self._group_indices[kind] = len(self.code.groups)
            self.code.groups.append(names)
        return self._group_indices[kind]


def code_of_released_snapshot(run: Run) -> Code:
    """The first release did not list a run's code, so all the source in its snapshot counts."""
    code, digests = Code(), Digests(run.home)
    for folder in ("code", "packages"):
        files = {str(file.relative_to(run.home.path)): file for file in digests.files_of(run.folder / folder)}
        sources = {name: file for name, file in files.items() if is_source(name)}
        code.files |= {name: CodeFile(name, stamp_of(str(file)), digests.of(file)) for name, file in sources.items()}
    code.groups = [list(code.files)]
    code.groups_of = {task_id: [0] for task_id in run.keyed_tasks}
    return code


def learn_results(run: Run) -> None:
    """Call it when a local run has ended. The files that its jobs wrote into the project are then no part of a key."""
    if before := Code.read(run).before_run:
        with suppress(TooManyFiles):
            project = Project(Path(run.record.directory), run.home)
            project.learn_results(set(before["counted"]), set(before["results"]), before["named"])
