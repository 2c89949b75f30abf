"""Dividing a task's time among phases, such as loading and compiling."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_seconds: dict[str, float] = defaultdict(float)
# For each phase that is open, outermost first, the time that phases inside it have taken.
_nested_seconds: list[float] = []


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Counts the time in this block, or in the function that it decorates, towards the phase `name`.

    Time in a nested phase counts only there. Only the main thread is timed, so the phases add up to no more than the
    task's time, and work in the background counts only while the lane waits for it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _nested_seconds.append(0.0)
    started = time.monotonic()
    try:
        yield
    finally:
        elapsed = time.monotonic() - started
        _seconds[name] += elapsed - _nested_seconds.pop()
        if _nested_seconds:
            _nested_seconds[-1] += elapsed


def phase_seconds() -> dict[str, float]:
    """The time that this process has spent in each phase so far."""
    return dict(_seconds)
