"""A run as it stands now."""

import json
from contextlib import suppress
from dataclasses import replace

from ..backends.backend import Activity
from ..backends.registry import backend_of
from ..base.typed import structure
from ..cli.render.text import printable, say
from ..protocol import Progress
from ..store.records import Cause, State, TaskStatus
from ..store.runs import Run, overall_state


class RunView:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.backend = backend_of(run)
        self.statuses = dict.fromkeys(run.tasks, TaskStatus())
        self._open = dict.fromkeys(run.tasks)
        self.active = True
        self._problem: str | None = None
        self.refresh()

    @property
    def state(self) -> State:
        return overall_state(self.statuses.values())

    def refresh(self) -> list[str]:
        """Reads the statuses that can still change, and returns the ids of those that did."""
        # Asked first: once nothing is active, what is read next is final.
        activity = self.backend.poll(self.run, self._open)
        self.active = activity.is_active
        if activity.problem and activity.problem != self._problem:
            say(printable(f"warning: the statuses may be stale: {activity.problem}"))
        self._problem = activity.problem
        touched, changed = self.run.touched_tasks(), []
        for task_id in list(self._open):
            status = self.run.status(task_id) if task_id in touched else TaskStatus()
            if status.state.is_active:
                status = self._as_it_stands(task_id, status, activity)
            if (status.state, status.attempts) != (self.statuses[task_id].state, self.statuses[task_id].attempts):
                changed.append(task_id)
            self.statuses[task_id] = status
            if not status.state.is_active:
                del self._open[task_id]
        return changed

    def _as_it_stands(self, task_id: str, status: TaskStatus, activity: Activity) -> TaskStatus:
        """A task whose worker is gone cannot record that itself."""
        if self.active and task_id not in activity.ended:
            return replace(status, detail=activity.waiting.get(task_id, status.detail))
        needs = {need: self.statuses[need].state for need in self.run.tasks[task_id].needs}
        if self.run.cancel_request.exists():
            return replace(status, state=State.CANCELLED, cause=None, detail=None)
        if unmet := [need for need, state in needs.items() if not state.is_done]:
            return replace(status, state=State.SKIPPED, detail=f"it needs {unmet[0]}")
        if task_id not in activity.ended and status.state == State.PENDING:
            return replace(status, state=State.SKIPPED, detail="the run's supervisor is gone")
        cause, detail = activity.ended.get(task_id, (Cause.LOST, "its worker is gone"))
        return replace(status, state=State.FAILED, cause=cause, detail=detail)

    def running(self) -> list[str]:
        return [task_id for task_id in self._open if self.statuses[task_id].state == State.RUNNING]

    def progress(self, task_id: str) -> Progress | None:
        with suppress(FileNotFoundError, ValueError):
            if self.statuses[task_id].state == State.RUNNING:
                return structure(Progress, json.loads(self.run.progress_file(task_id).read_bytes()))
        return None
