"""A run's folder: its record, and a folder for each task with its status and log."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..errors import BadValue, LaunchError, suggest
from ..spec.schema import Task
from ..typed import structure, unstructure
from .files import write_json
from .home import Home
from .records import FORMAT, RunRecord, State, TaskStatus

_RECORD = "run.json"
_STATUS = "status.json"


def run_ids(home: Home) -> list[str]:
    return sorted(path.parent.name for path in home.runs.glob(f"*/{_RECORD}"))


def overall_state(statuses: Iterable[TaskStatus]) -> State:
    states = {status.state for status in statuses}
    if any(state.is_active for state in states):
        return State.RUNNING
    if State.CANCELLED in states:
        return State.CANCELLED
    return State.SUCCEEDED if all(state.is_done for state in states) else State.FAILED


@dataclass(frozen=True)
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
            (run.folder / "tasks").mkdir()
            return run

    @classmethod
    def find(cls, home: Home, run_id: str | None) -> Self:
        known = run_ids(home)
        if not known:
            raise LaunchError(f"there are no runs in {home.path}. Start one with `launch run`, or set LAUNCH_HOME.")
        if run_id is not None and run_id not in known:
            raise LaunchError(f"there is no run {run_id!r} in {home.path}. {suggest(run_id, known[-10:])}")
        return cls(home, run_id or known[-1])

    @property
    def folder(self) -> Path:
        return self.home.runs / self.id

    @property
    def cancel_request(self) -> Path:
        return self.folder / "cancel"

    def publish(self, record: RunRecord) -> None:
        write_json(self.folder / _RECORD, unstructure(record))
        vars(self)["record"] = record

    @cached_property
    def record(self) -> RunRecord:
        return _read(RunRecord, self.folder / _RECORD)

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.id: task for task in self.record.tasks}

    def task_folder(self, task_id: str) -> Path:
        return self.folder / "tasks" / task_id

    def log(self, task_id: str) -> Path:
        return self.task_folder(task_id) / "log"

    def progress_file(self, task_id: str) -> Path:
        return self.task_folder(task_id) / "progress.json"

    def output(self, status: TaskStatus) -> Path | None:
        return None if status.output is None else self.home.path / status.output

    def touched_tasks(self) -> set[str]:
        """The others are pending."""
        return {path.name for path in (self.folder / "tasks").iterdir()}

    def status(self, task_id: str) -> TaskStatus:
        path = self.task_folder(task_id) / _STATUS
        return _read(TaskStatus, path) if path.exists() else TaskStatus()

    def set_status(self, task_id: str, status: TaskStatus) -> None:
        self.task_folder(task_id).mkdir(exist_ok=True)
        write_json(self.task_folder(task_id) / _STATUS, unstructure(status))


def _read[Record](kind: type[Record], path: Path) -> Record:
    try:
        data: Any = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
            raise LaunchError(f"{path} has format {data['format']}, and this release reads {FORMAT}. Upgrade launch.")
        return structure(kind, data)
    except (ValueError, BadValue) as error:
        raise LaunchError(
            f"{path} is damaged ({error}). Run the spec again: finished lanes are in the cache."
        ) from None
