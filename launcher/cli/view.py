"""A run as it stands now."""

import json
from contextlib import suppress
from dataclasses import replace

from ..backends import load_backend
from ..child.protocol import Progress
from ..store.records import Cause, State, TaskStatus
from ..store.runs import Run, overall_state
from ..typed import structure


class RunView:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.backend = load_backend(run.record.backend)
        self.statuses = dict.fromkeys(run.tasks, TaskStatus())
        self._open = dict.fromkeys(run.tasks)
        self.active = True
        self.refresh()

    @property
    def state(self) -> State:
        return overall_state(self.statuses.values())

    def refresh(self) -> list[str]:
        """Reads the statuses that can still change, and returns the ids of those that did."""
        # Asked first: once nothing is active, what is read next is final.
        self.active = self.backend.is_active(self.run)
        touched, changed = self.run.touched_tasks(), []
        for task_id in list(self._open):
            status = self.run.status(task_id) if task_id in touched else self.statuses[task_id]
            if not self.active and status.state == State.RUNNING:
                status = replace(status, state=State.FAILED, cause=Cause.LOST, detail="its worker is gone")
            elif not self.active and status.state == State.PENDING:
                status = replace(status, state=State.SKIPPED, detail="the run's supervisor is gone")
            if (status.state, status.attempts) != (self.statuses[task_id].state, self.statuses[task_id].attempts):
                changed.append(task_id)
            self.statuses[task_id] = status
            if not status.state.is_active:
                del self._open[task_id]
        return changed

    def running(self) -> list[str]:
        return [task_id for task_id in self._open if self.statuses[task_id].state == State.RUNNING]

    def progress(self, task_id: str) -> Progress | None:
        with suppress(FileNotFoundError, ValueError):
            if self.statuses[task_id].state == State.RUNNING:
                return structure(Progress, json.loads(self.run.progress_file(task_id).read_bytes()))
        return None
