"""The lock on a run, which is held while a submitter or a local supervisor may start its tasks."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def held(lock: IO[bytes]) -> Iterator[IO[bytes]]:
    """Releases the lock at the end of the block, also if a process that inherited it lives on."""
    with lock:
        try:
            yield lock
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)


@contextmanager
def unclaimed(run: Run) -> Iterator[bool]:
    """Yields whether the run is not claimed. If so, it cannot be until the block ends, so keep that short."""
    if (lock := try_lock(_lock_path(run), shared=True)) is None:
        yield False
        return
    with lock:
        yield True


def is_claimed(run: Run) -> bool:
    return is_locked(_lock_path(run))


def is_locked(path: Path) -> bool:
    try:
        lock = try_lock(path, shared=True)
    except FileNotFoundError:
        return False
    if lock is not None:
        lock.close()
    return lock is None


def still_running(run: Run) -> LaunchError:
    return LaunchError(
        f"run {run.id} is still running. Follow it with `launch logs -f`, or stop it with `launch cancel`."
    )
