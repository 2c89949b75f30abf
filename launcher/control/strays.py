"""Ending the processes on this machine that have outlived their run's supervisor and workers."""

from collections.abc import Iterable
from contextlib import suppress

from ..backends import is_claimed
from ..backends.local.cancelling import longest_grace
from ..backends.local.marks import end_processes, processes_of
from ..base.errors import LaunchError
from ..store.runs import Run
from .requests import Notify


def end_strays(runs: Iterable[Run], notify: Notify) -> None:
    """Does nothing to a run that is still supervised. It needs no readable record."""
    for run in runs:
        if not (strays := processes_of(run)) or is_claimed(run):
            continue
        notify(f"note: ending {len(strays)} process{'es' * (len(strays) != 1)} that run {run.id} left behind.")
        grace = 0.0
        with suppress(LaunchError, OSError):
            grace = longest_grace(run)
        if left := end_processes(run, grace):
            notify(f"warning: SIGKILL did not end process {', '.join(map(str, left))}.")
