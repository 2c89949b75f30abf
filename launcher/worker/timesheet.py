"""Divides all the time that a worker spends on a lane's task among the phases."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..base.phases import OTHER, START, in_order
from ..protocol import Usage


class Timesheet:
    """Make it when the worker takes the task. `earlier` has the phases of the task's earlier workers."""

    def __init__(self, earlier: Mapping[str, float]) -> None:
        self._seconds = defaultdict(float, earlier)
        self._counted_until = time.time()

    def add_attempt(self, usage: Usage) -> None:
        """Call it when the child has ended. All that came before the lane's turn counts as its start."""
        self._count_until(min(usage.began or 0, time.time()), START)
        for name, seconds in usage.phases.items():
            self._seconds[name] += seconds
            self._counted_until += seconds
        self._count_until(time.time(), OTHER)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._count_until(time.time(), OTHER)
        try:
            yield
        finally:
            self._count_until(time.time(), name)

    def seconds(self) -> dict[str, float]:
        return {name: round(self._seconds[name], 3) for name in in_order(self._seconds)}

    def _count_until(self, moment: float, name: str) -> None:
        if moment > self._counted_until:
            self._seconds[name] += moment - self._counted_until
            self._counted_until = moment
