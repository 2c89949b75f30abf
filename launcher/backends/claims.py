"""The lock on a run, which is held while a submitter or a local supervisor may start its tasks."""

import time
from pathlib import Path
from typing import IO

from ..base.errors import LaunchError
from ..base.files import try_lock
from ..store.notices import reserve_notices
from ..store.runs import Run
from ..store.spending import forget_spending

_CLAIM_TRIES = 20


def _lock_path(run: Run) -> Path:
    return run.folder / "supervisor.lock"


def claim(run: Run) -> IO[bytes]:
    """Locks the run for a submission, until the returned file is closed. Raises if the run is claimed already."""
    # `is_claimed` holds the lock for an instant, so one refusal proves nothing.
    for _ in range(_CLAIM_TRIES):
        if lock := try_lock(_lock_path(run)):
            try:
                reserve_notices(run)
                forget_spending(run)
            except OSError:
                lock.close()
                raise
            return lock
        time.sleep(0.02)
    raise still_running(run)


def is_claimed(run: Run) -> bool:
    if not _lock_path(run).exists():
        return False
    lock = try_lock(_lock_path(run), shared=True)
    if lock is not None:
        lock.close()
    return lock is None


def still_running(run: Run) -> LaunchError:
    return LaunchError(
        f"run {run.id} is still running. Follow it with `launch logs -f`, or stop it with `launch cancel`."
    )
