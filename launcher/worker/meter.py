"""The time and money of one attempt, and the run's budget."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..rules.plan import Plan
from ..spec.schema import Task
from ..store.costs import hourly_price
from ..store.notices import note_cancel
from ..store.records import Cause, TaskStatus
from ..store.runs import Run
from ..store.spending import Spending
from .causes import Failure

OVER_BUDGET = Failure(Cause.PREEMPTED, "the run reached its --max-cost")

_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 30


class Meter:
    """Each worker adds its own cost to the run's total and looks at that, so no process has to stay and watch.

    Without locks there is no shared total. A worker then stops at its own cost, and the backend keeps the budget.
    """

    def __init__(
        self, run: Run, task: Task, plan: Plan, status: TaskStatus, update: Callable[..., None], *, has_locks: bool
    ) -> None:
        self._run, self._before, self._update = run, status, update
        self._price = hourly_price(run.record.prices, task.options.resources, plan.target)
        self._started = self._written = time.monotonic()
        # The budget is checked a hundred times in the time that this task alone would take to spend it.
        budget = run.record.max_cost
        pause = 3600 * budget / self._price / 100 if budget is not None and self._price else _LONGEST_PAUSE
        self.pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._spending = Spending(run) if budget is not None and has_locks else None
        self._cost = status.cost or 0

    def reading(self) -> dict[str, Any]:
        """The `seconds` and `cost` of the task's status, over all its attempts so far. The total gets them too."""
        seconds = time.monotonic() - self._started
        cost = None if self._price is None else (self._before.cost or 0) + self._price * seconds / 3600
        if cost is not None:
            if self._spending:
                self._spending.add(cost - self._cost)
            self._cost = cost
        return {"seconds": self._before.seconds + seconds, "cost": cost}

    def is_over_budget(self) -> bool:
        """Records the cost so far. If the run has spent its budget, this also cancels the whole run."""
        run = self._run
        if self._price is not None and time.monotonic() - self._written >= self.pause:
            # A disk that is full for a moment is no reason to end the child.
            with suppress(OSError):
                self._update(**self.reading())
            self._written = time.monotonic()
        if run.record.max_cost is None:
            return False
        if is_over := (self._spending.add(0) if self._spending else self._cost) >= run.record.max_cost:
            note_cancel(run)
        return is_over
