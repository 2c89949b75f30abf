"""Which tasks may start, and which never will because a task that they need has not succeeded."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ..spec.schema import Task
from .records import State, TaskStatus


class Readiness:
    """Every backend, the worker and the handle on a run ask this. `state_of` gives a task's state by its id."""

    def __init__(self, state_of: Callable[[str], State]) -> None:
        self._state_of = state_of
        # By task id, how many of its first needs are known to be met. A merge may need 10,000 shards, and is asked
        # about as each one ends.
        self._needs_met = Counter[str]()

    def is_ready(self, task: Task) -> bool:
        while (met := self._needs_met[task.id]) < len(task.needs):
            state = self._state_of(task.needs[met])
            if state.is_active or not (state.is_done or met < task.optional_needs):
                return False
            self._needs_met[task.id] += 1
        return self._empty_gather(task, can_wait=False) is None

    def skipped(self, task: Task, status: TaskStatus, *, can_wait: bool = True) -> TaskStatus | None:
        """The task's new status if it has to be skipped. Unless it `can_wait`, an unfinished task counts as failed."""
        for need in task.required:
            if not self._may_succeed(need, can_wait):
                return replace(status, state=State.SKIPPED, detail=f"it needs {need}")
        if step := self._empty_gather(task, can_wait):
            return replace(status, state=State.SKIPPED, detail=f"it needs a point of {step}")
        return None

    def _may_succeed(self, task_id: str, can_wait: bool) -> bool:
        return (state := self._state_of(task_id)).is_done or (can_wait and state.is_active)

    def _empty_gather(self, task: Task, can_wait: bool) -> str | None:
        """A step that the task gathers, and of which no point can succeed."""
        for gather in task.gathers.values():
            # The last points end last, so while a sweep fails this stops at once.
            pairs = zip(reversed(gather.tasks), reversed(gather.scored_by), strict=True)
            if not any(all(self._may_succeed(each, can_wait) for each in pair) for pair in pairs):
                return gather.steps[-1]
        return None
