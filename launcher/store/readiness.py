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
        # By task id, how many of its first needs are known to be done. A merge may need 10,000 shards, and is asked
        # about as each one ends.
        self._needs_done = Counter[str]()

    def is_ready(self, task: Task) -> bool:
        while (done := self._needs_done[task.id]) < len(task.needs) and self._state_of(task.needs[done]).is_done:
            self._needs_done[task.id] += 1
        return done == len(task.needs)

    def skipped(self, task: Task, status: TaskStatus, *, can_wait: bool = True) -> TaskStatus | None:
        """The task's new status if it has to be skipped. Unless it `can_wait`, an unfinished need is enough."""
        for need in task.needs:
            state = self._state_of(need)
            if not (state.is_done or (can_wait and state.is_active)):
                return replace(status, state=State.SKIPPED, detail=f"it needs {need}")
        return None
