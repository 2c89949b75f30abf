"""Dividing a task's time among phases, such as loading and compiling."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

START, COMPILE, DISK = "start", "compile", "disk"
# What is left of a task's time.
OTHER = "other"
PHASES = (START, "load", COMPILE, "device", "transfer", DISK)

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


def in_order(names: Iterable[str]) -> list[str]:
    """The usual phases, then those that a lane has named itself, and then the rest of the time."""
    present = set(names)
    ordered = dict.fromkeys([*PHASES, *sorted(present - {OTHER}), OTHER])
    return [name for name in ordered if name in present]
