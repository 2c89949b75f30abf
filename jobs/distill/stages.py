"""Timing the stages of distillation, for the task's log."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stages:
    """Seconds on the clock, by stage. Each includes its compiling and transfers, which a task's phases tell apart."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._counted = 0.0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Adds the time of this block, or of the function that it decorates, but not that of stages inside it.

        Work that it leaves running on the devices counts towards the next stage.
        """
        started, counted = time.monotonic(), self._counted
        yield
        own = time.monotonic() - started - (self._counted - counted)
        self._seconds[stage] += own
        self._counted += own

    def __str__(self) -> str:
        return ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in self._seconds.items())
