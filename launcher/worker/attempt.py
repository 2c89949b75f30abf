"""Supervising one child, from its start until its last process has ended."""

import math
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from ..base.frozen import frozen_kw_only
from ..software.containers import Engine
from ..spec.schema import Resources
from ..store.records import Cause
from .causes import Failure, explain_exit, full_disk, kernel_oom_kills
from .checkpoints import CheckpointWatch, saved_files
from .invocation import Invocation, end_child, start_child
from .lease import Lease
from .live_curves import SECONDS_BETWEEN_LOOKS, LiveCurves
from .meter import OVER_BUDGET, Meter
from .processes import Parent
from .secrets import redacting, scrub_results
from .utilization import Utilization

# A scheduler's warning that the allocation is about to end.
TIME_WARNING = signal.SIGUSR2


def stop_reason(parent: Parent) -> Failure:
    if parent.stop_signal == signal.SIGHUP:
        return Failure(Cause.LOST, "its supervisor ended")
    if parent.stop_signal == TIME_WARNING:
        return Failure(Cause.TIMEOUT, "reached the longest time that the backend gives")
    return Failure(Cause.PREEMPTED, "its worker was told to stop")


@frozen_kw_only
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
    utilization: Utilization
    lease: Lease | None = None
    # For a command. A lane reports its own progress.
    curves: LiveCurves | None = None

    def supervise(self, parent: Parent) -> Failure | None:
        """Runs the child until it and all its descendants have ended. None if it succeeded."""
        oom_kills, at_start = kernel_oom_kills(), saved_files(self.folder) if self.resources.time else {}
        with self.log.open("ab", buffering=0) as log, redacting(log, self.secrets) as output:
            log_start = log.tell()
            try:
                child = start_child(self.invocation, output)
            except OSError as error:
                name = error.filename or self.invocation.arguments[0]
                return Failure(Cause.FAILED, f"cannot start {name}: {error.strerror}")
            with self.utilization.sampling():
                interruption = self._wait(parent, child.pid)
            if interruption and interruption.cause == Cause.TIMEOUT:
                interruption = replace(interruption, has_checkpoint=self._end_with_checkpoint(parent, child.pid))
            else:
                self._end(parent, child.pid)
        child.returncode = parent.exited.pop(child.pid, -signal.SIGKILL)
        # A child that was told to stop may exit with zero after a checkpoint, its work unfinished.
        if interruption is not None:
            return replace(interruption, is_pause=interruption.is_pause and saved_files(self.folder) != at_start)
        if child.returncode == 0:
            scrub_results(self.folder, self.secrets)
            return None
        return explain_exit(child.returncode, self.folder, self.log, log_start, oom_kills)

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
            if self.lease and not self.lease.is_held:
                return Failure(Cause.LOST, "a later attempt has taken over")
            if self.meter.is_over_budget():
                return OVER_BUDGET
            if self.curves:
                self.curves.refresh()
            pause = min(self.meter.pause, SECONDS_BETWEEN_LOOKS if self.curves else math.inf)
            parent.wait(min(pause, own_deadline - now, (self.deadline or math.inf) - now))
        # A scheduler may signal the child too, whose status then says nothing about its work.
        return stop_reason(parent) if parent.stop_signal == signal.SIGTERM else None

    def _end_with_checkpoint(self, parent: Parent, pid: int) -> bool:
        """Ends the child, and returns whether it saved a checkpoint meanwhile."""
        with CheckpointWatch(self.folder) as watch:
            grace_ends = time.monotonic() + self.resources.grace.seconds
            self._end(parent, pid)
            status = parent.exited.get(pid, -signal.SIGKILL)
            was_killed = time.monotonic() >= grace_ends or (status < 0 and status != -signal.SIGTERM)
            was_cut_short = was_killed or full_disk(self.folder) is not None
            return watch.has_checkpoint(was_cut_short=was_cut_short, died_of_signal=status < 0)

    def _end(self, parent: Parent, pid: int) -> None:
        grace, container = self.resources.grace.seconds, self.invocation.container
        is_srun = self.resources.nodes > 1 or (container is not None and container.engine == Engine.PYXIS)
        if is_srun and pid not in parent.exited:
            # srun kills its tasks on SIGTERM. It forwards SIGUSR1, which each node turns into SIGTERM for its child.
            os.kill(pid, signal.SIGUSR1)
            deadline = time.monotonic() + grace + 5
            while pid not in parent.exited and time.monotonic() < deadline:
                parent.wait(0.1)
        end_child(parent, self.invocation, grace)
