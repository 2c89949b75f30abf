"""Seeing a cancel through from outside, since the run's own processes may be stopped, stuck or dead."""

import signal
import time

from ...base.errors import LaunchError
from ...store.records import State
from ...store.runs import Run
from ..claims import is_claimed
from .marks import Role, processes_of, send

# Counted from the end of the grace time. A worker, and then its supervisor, first get a moment to do the job.
WORKER_SECONDS = 2
_SUPERVISOR_SECONDS = 3
_GIVE_UP_SECONDS = 15


def longest_grace(run: Run) -> float:
    """Of the tasks that were last recorded as running."""
    started = (run.tasks[task_id] for task_id in run.touched_tasks() & run.tasks.keys())
    running = (task for task in started if run.status(task.id).state == State.RUNNING)
    return max((task.options.resources.grace.seconds for task in running), default=0)


class Cancellation:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._grace_ends = time.monotonic() + longest_grace(run)
        self._has_told_strays = False

    def advance(self) -> None:
        """Sends the signals that are due by now. Raises if the run has outlived them all."""
        run, overdue = self._run, time.monotonic() - self._grace_ends
        is_supervised, processes = is_claimed(run), processes_of(run)
        if overdue > _GIVE_UP_SECONDS and (processes or is_supervised):
            raise LaunchError(f"run {run.id} has not stopped: {_obstacle([process.pid for process in processes])}")
        if not is_supervised and not self._has_told_strays:
            send(processes, signal.SIGTERM, signal.SIGCONT)
            self._has_told_strays = True
        elif overdue > (_SUPERVISOR_SECONDS if is_supervised else 0):
            send(processes, signal.SIGKILL)
        else:
            send(processes_of(run, [Role.SUPERVISOR]), signal.SIGTERM)
            send(processes, signal.SIGCONT)


def _obstacle(pids: list[int]) -> str:
    if pids:
        return f"SIGKILL did not end process {', '.join(map(str, pids))}. Look for a disk or a driver that hangs."
    return (
        "none of its processes can be found from here. Run `launch cancel` on the host and as the user that started "
        "it, or end the `launch` command that is still submitting it."
    )
