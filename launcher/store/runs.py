"""A run's folder: its record, and a folder for each task with its status and log."""

import json
import os
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from ..base import secrets, site
from ..base.errors import Damaged, LaunchError
from ..base.files import open_regular, read_json, reading_record, write_text
from ..base.frozen import frozen
from ..base.text import shorten, storable
from ..base.typed import structure, unstructure
from ..protocol import Progress
from ..rules.plan import Plan
from ..spec.schema import Task, keyed_tasks, map_text, referenced_steps
from .changes import note_change
from .git import REPOSITORY_VARIABLES
from .home import Home
from .records import FORMAT, Cause, RunRecord, State, TaskStatus

RECORD_FILE = "run.json"
_SPARE_RECORD = "run.spare.json"
STATUS_FILE = "status.json"
_MOST_PROGRESS_BYTES = 2**20
_LONGEST_LABEL = 100
# No count of items, and no Unix time, is this large.
_ABSURD_COUNT, _ABSURD_TIME = 10**18, 10**11


@cache
def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def run_ids(home: Home) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        runs = str(home.runs)
        names = (name for name in os.listdir(runs) if not name.startswith("."))  # noqa: PTH208 (this is a hot loop)
        return sorted(name for name in names if _was_published(f"{runs}/{name}"))
    return []


def _was_published(folder: str) -> bool:
    """Even a run that has lost both copies of its record is known, by a task that has had an attempt."""
    if any(os.path.lexists(f"{folder}/{name}") for name in (RECORD_FILE, _SPARE_RECORD)):
        return True
    for path in Path(folder).glob(f"tasks/*/{STATUS_FILE}"):
        with suppress(OSError, Damaged):
            if read_json(TaskStatus, path).attempts:
                return True
    return False


def overall_state(statuses: Iterable[TaskStatus]) -> State:
    return state_of_all({status.state for status in statuses})


def state_of_all(states: Collection[State]) -> State:
    if any(state.is_active for state in states):
        return State.UNKNOWN if State.UNKNOWN in states else State.RUNNING
    if State.CANCELLED in states:
        return State.CANCELLED
    return State.SUCCEEDED if all(state.is_done for state in states) else State.FAILED


@frozen
class Run:
    home: Home
    id: str

    @classmethod
    def reserve(cls, home: Home) -> Self:
        """Makes the folder. No command sees the run until `publish`. Ids sort by time."""
        home.create()
        while True:
            now = time.time()
            run = cls(home, f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 0x10000):04x}")
            try:
                run.folder.mkdir()
            except FileExistsError:
                continue
            run.make_tasks_folder()
            return run

    @classmethod
    def at(cls, home: str, run_id: str) -> Self:
        """For a process that was given the state folder and the run's id as arguments."""
        return cls(Home(Path(home)), run_id)

    @cached_property
    def folder(self) -> Path:
        return self.home.runs / self.id

    @property
    def cancel_request(self) -> Path:
        return self.folder / "cancel"

    @property
    def task_cancel_requests(self) -> Path:
        """A folder with an empty file for each task that is cancelled by itself, named by its id."""
        return self.folder / "cancel-tasks"

    def cancelled_tasks(self) -> set[str]:
        return {path.name for path in self.task_cancel_requests.glob("*")}

    def is_cancelled(self, task_id: str) -> bool:
        return self.cancel_request.exists() or (self.task_cancel_requests / task_id).exists()

    def publish(self, record: RunRecord) -> None:
        distinct = {id(task.options): task.options for task in record.tasks}
        options = {key: unstructure(each) for key, each in distinct.items()}
        tasks = [
            unstructure(vars(task) | {"options": None}) | {"options": options[id(task.options)]}
            for task in record.tasks
        ]
        fields = unstructure(replace(record, tasks=()))
        # A plan holds inherited variables, such as XLA_FLAGS. Each worker plans again, from its own environment.
        text = json.dumps(fields | {"tasks": tasks, "plans": secrets.hide_in(fields["plans"])})
        for name in (RECORD_FILE, _SPARE_RECORD):
            write_text(self.folder / name, text)
        vars(self)["record"] = record
        vars(self).pop("tasks", None)

    @cached_property
    def record(self) -> RunRecord:
        try:
            record = _read_record(self.folder / RECORD_FILE)
        except Damaged as error:
            try:
                record = _read_record(self.folder / _SPARE_RECORD)
            except Damaged:
                raise Damaged(f"{error} Run the spec again: what was cached is kept.") from None
            _warn(f"{self.folder / RECORD_FILE} is damaged, so its spare copy is read.")
        secrets.declare(name for task in record.tasks for name in task.options.secrets)
        return record

    def record_text(self) -> str:
        """Whatever can be read of the record and its spare copy."""
        text = ""
        for name in (RECORD_FILE, _SPARE_RECORD):
            with suppress(OSError), open_regular(self.folder / name) as file:
                text += file.read().decode(errors="replace")
        return text

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.id: task for task in self.record.tasks}

    @cached_property
    def keyed_tasks(self) -> set[str]:
        return keyed_tasks(self.record.tasks)

    @cached_property
    def secrets(self) -> set[str]:
        return {name for task in self.record.tasks for name in task.options.secrets}

    @property
    def directory(self) -> Path:
        """Where children run."""
        snapshot = self.record.snapshot
        return self.home.path / snapshot.directory if snapshot else Path(self.record.directory)

    def enter(self) -> None:
        """Puts a remote worker where the submitter was: in the working folder, and with its site's cards."""
        os.chdir(self.directory)
        os.environ[site.VARIABLE] = str(self.folder / "site.json")
        # The state folder is usually inside the user's repository, which a job's git must never find.
        os.environ["GIT_CEILING_DIRECTORIES"] = str(self.home.path)
        for name in REPOSITORY_VARIABLES:
            os.environ.pop(name, None)
        # `uv run` would point the user's own environment at the snapshot's code.
        if any((folder / ".venv").is_symlink() for folder in (self.directory, self.folder / "code")):
            os.environ.setdefault("UV_NO_SYNC", "1")

    def placed_task(self, task_id: str) -> Task:
        """The task, with the paths of the snapshot's copies in place of the originals."""
        task, snapshot = self.tasks[task_id], self.record.snapshot
        if snapshot is None:
            return task

        def placed(text: str) -> str:
            return str(self.home.path / snapshot.moved[text]) if text in snapshot.moved else text

        # The relative paths that were moved start from the folder where launch ran.
        command = tuple(word if task.options.cwd and word[:1] != "/" else placed(word) for word in task.command)
        files = tuple(map(placed, task.files))
        return replace(task, files=files, command=command, settings=map_text(task.settings, placed))

    def python_path(self, current: str) -> str:
        """PYTHONPATH with the snapshot's copies, which take precedence over an editable install of the originals."""
        snapshot, entries = self.record.snapshot, list(filter(None, current.split(os.pathsep)))
        if snapshot is None:
            return current
        for index, entry in enumerate(map(Path, entries)):
            if (
                entry.is_relative_to(snapshot.root)
                and (copy := self.folder / "code" / entry.relative_to(snapshot.root)).is_dir()
            ):
                entries[index] = str(copy)
        copies = [self.folder / "packages", *(self.home.path / folder for folder in snapshot.python_path)]
        return os.pathsep.join(dict.fromkeys([*entries, *map(str, copies)]))

    def submitted_plan(self, task_id: str) -> Plan | None:
        record = self.record
        return record.plans[record.plan_of[task_id]] if task_id in record.plan_of else None

    def make_tasks_folder(self) -> None:
        (self.folder / "tasks").mkdir(exist_ok=True)

    def task_folder(self, task_id: str) -> Path:
        return self.folder.joinpath("tasks", task_id)

    def log(self, task_id: str) -> Path:
        return self.task_folder(task_id) / "log"

    def progress_file(self, task_id: str) -> Path:
        return self.task_folder(task_id) / "progress.json"

    def usage_file(self, task_id: str) -> Path:
        return self.task_folder(task_id) / "usage.json"

    def output(self, status: TaskStatus) -> Path | None:
        return None if status.output is None else self.home.path / status.output

    def progress(self, task_id: str) -> Progress | None:
        """What the task's child last reported, if that makes sense."""
        with suppress(OSError, Damaged):
            if (path := self.progress_file(task_id)).stat().st_size <= _MOST_PROGRESS_BYTES:
                progress = read_json(Progress, path)
                if max(abs(progress.done), abs(progress.total)) < _ABSURD_COUNT:
                    label = shorten(storable(secrets.hide_in_childs_text(progress.label)), _LONGEST_LABEL)
                    ends = progress.ends if abs(progress.ends or 0) < _ABSURD_TIME else None
                    values = {storable(secrets.hide_in_childs_text(name)): at for name, at in progress.values.items()}
                    return replace(progress, label=label, ends=ends, values=values)
        return None

    def touched_tasks(self, *, strict: bool = False) -> set[str]:
        """The ids of the tasks that have a folder. The others are pending, so their statuses need not be read."""
        folder = self.folder / "tasks"
        try:
            with os.scandir(folder) as entries:
                return {entry.name for entry in entries if entry.is_dir()}
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            problem = f"{folder} cannot be read ({error.strerror}). Mend it with `launch resume {self.id}`."
        if strict:
            raise Damaged(problem)
        _warn(problem)
        return set()

    def status(self, task_id: str, *, strict: bool = False) -> TaskStatus:
        """A damaged status counts as a failure, unless `strict`. `resume` then finds any finished output again."""
        path = self.task_folder(task_id) / STATUS_FILE
        try:
            return _read_status(path)
        except FileNotFoundError:
            return TaskStatus()
        except Damaged:
            if strict:
                raise Damaged(f"{path} is damaged. Mend it with `launch resume {self.id}`.") from None
            return TaskStatus(state=State.FAILED, cause=Cause.LOST, detail=f"{path} is damaged")

    def cost_so_far(self) -> float:
        """The sum over all statuses, which for speed are not validated."""
        total = 0.0
        for path in (self.folder / "tasks").glob(f"*/{STATUS_FILE}"):
            with suppress(OSError, ValueError, AttributeError, TypeError):
                total += json.loads(path.read_bytes()).get("cost") or 0
        return total

    def set_status(self, task_id: str, status: TaskStatus) -> None:
        folder, fields = self.task_folder(task_id), unstructure(status)
        folder.mkdir(exist_ok=True)
        # These may quote the child or the environment.
        hidden = {name: secrets.hide_in(fields[name]) for name in ("detail", "warnings", "plan")}
        self._write_status(folder / STATUS_FILE, json.dumps(fields | hidden))
        note_change(self.folder, task_id)

    def _write_status(self, path: Path, text: str) -> None:
        write_text(path, text)


def _read_status(path: Path) -> TaskStatus:
    with reading_record(path) as data:
        status = structure(TaskStatus, data)
        if not (isinstance(data, dict) and "state" in data) or (status.state.is_done and not status.output):
            raise ValueError("it is not whole")
        return status


def _read_record(path: Path) -> RunRecord:
    try:
        with reading_record(path) as data:
            if isinstance(data, dict) and isinstance(number := data.get("format"), int) and number > FORMAT:
                raise LaunchError(f"{path} has format {number}, and this release reads {FORMAT}. Upgrade launch.")
            record = structure(RunRecord, data)
            _check_references(record)
            return record
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None


def _check_references(record: RunRecord) -> None:
    """Raises `ValueError` if the record's parts, each of the right type, do not fit together."""
    earlier: set[str] = set()
    for task in record.tasks:
        if task.id in earlier or not earlier.issuperset((*task.needs, *task.merges, *task.inputs.values())):
            raise ValueError(f"the task {task.id} is out of order")
        gathered = (other for gather in task.gathers.values() for other in (*gather.tasks, *gather.scored_by))
        if not set(gathered).issubset(task.needs):
            raise ValueError(f"the task {task.id} has lost a point that it gathers")
        read = [task.settings, task.command, task.options.env, task.options.cwd]
        if not {*task.inputs, *task.gathers} >= set(referenced_steps(read)):
            raise ValueError(f"the task {task.id} has lost an input")
        earlier.add(task.id)
    if not earlier or not all(0 <= index < len(record.plans) for index in record.plan_of.values()):
        raise ValueError("tasks or plans are missing")
    if not 0 <= record.created < _ABSURD_TIME:
        raise ValueError(f"{record.created} is not a time")
