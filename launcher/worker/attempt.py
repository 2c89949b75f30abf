"""Supervising one child, from its start until its last process has ended."""

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..spec.schema import Resources
from ..store.records import Cause
from .causes import Failure, explain_exit, kernel_oom_kills
from .invocation import Invocation, start_child
from .meter import OVER_BUDGET, Meter
from .processes import Parent
from .secrets import redacting

# A scheduler's warning that the allocation is about to end.
TIME_WARNING = signal.SIGUSR2


def stop_reason(parent: Parent) -> Failure:
    if parent.stop_signal == signal.SIGHUP:
        return Failure(Cause.LOST, "its supervisor ended")
    if parent.stop_signal == TIME_WARNING:
        return Failure(Cause.TIMEOUT, "reached the longest time that the backend gives")
    return Failure(Cause.PREEMPTED, "its worker was told to stop")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    invocation: Invocation
    resources: Resources
    folder: Path
    log: Path
    secrets: set[str]
    # The part of `resources.time` that earlier attempts used before they were preempted or lost.
    seconds_used: float
    # The backend's own limit, on the clock of `time.monotonic`.
    deadline: float | None
    meter: Meter

    def supervise(self, parent: Parent) -> Failure | None:
        """Runs the child until it and all its descendants have ended. None if it succeeded."""
        oom_kills, at_start = kernel_oom_kills(), _contents(self.folder)
        with self.log.open("ab", buffering=0) as log, redacting(log, self.secrets) as output:
            log_start = log.tell()
            try:
                child = start_child(self.invocation, output)
            except OSError as error:
                name = error.filename or self.invocation.arguments[0]
                return Failure(Cause.FAILED, f"cannot start {name}: {error.strerror}")
            interruption = self._wait(parent, child.pid)
            before_stop = _contents(self.folder) if interruption else None
            self._end(parent, child.pid)
        child.returncode = parent.exited.pop(child.pid, -signal.SIGKILL)
        # A child that was told to stop may exit with zero after a checkpoint, its work unfinished.
        if interruption is None:
            return None if child.returncode == 0 else explain_exit(child.returncode, self.log, log_start, oom_kills)
        at_end = _contents(self.folder)
        is_pause = interruption.is_pause and at_end != at_start
        return replace(interruption, has_checkpoint=at_end != before_stop, is_pause=is_pause)

    def _wait(self, parent: Parent, pid: int) -> Failure | None:
        """Returns None when the child exits by itself, or else the reason why it has to be stopped."""
        limit = self.resources.time
        own_deadline = time.monotonic() + limit.seconds - self.seconds_used if limit else math.inf
        while pid not in parent.exited:
            now = time.monotonic()
            if now >= own_deadline:
                return Failure(Cause.TIMEOUT, f"reached its time limit of {limit}")
            if parent.stop_signal is None and now >= (self.deadline or math.inf):
                parent.stop_signal = TIME_WARNING
            if parent.stop_signal is not None:
                # Reaching the backend's limit does not use up a retry if the task has time of its own left.
                return replace(stop_reason(parent), is_pause=parent.stop_signal == TIME_WARNING and limit is not None)
            if self.meter.is_over_budget():
                return OVER_BUDGET
            parent.wait(min(self.meter.pause, own_deadline - now, (self.deadline or math.inf) - now))
        # A scheduler may signal the child too, whose status then says nothing about its work.
        return stop_reason(parent) if parent.stop_signal == signal.SIGTERM else None

    def _end(self, parent: Parent, pid: int) -> None:
        grace = self.resources.grace.seconds
        if self.resources.nodes > 1 and pid not in parent.exited:
            # srun kills its tasks on SIGTERM. It forwards SIGUSR1, which each node turns into SIGTERM for its child.
            os.kill(pid, signal.SIGUSR1)
            deadline = time.monotonic() + grace + 5
            while pid not in parent.exited and time.monotonic() < deadline:
                parent.wait(0.1)
        parent.end_descendants(grace)


def _contents(folder: Path) -> set[tuple[str, int, int]]:
    """Each file's path, size and modification time, to tell whether the child has written anything."""
    files = set()
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with suppress(OSError):
            files.add((str(path), (status := path.lstat()).st_size, status.st_mtime_ns))
    return files
