"""The running total of what a run with a budget has cost, so that no worker has to sum all the statuses."""

import os
import time
from contextlib import suppress

from ..base.files import try_lock
from .runs import Run

_NAME = "spent"
_WIDTH = 32
# The lock is held for an instant, unless its holder has been stopped.
_LOCK_SECONDS = 1


def forget_spending(run: Run) -> None:
    """The statuses are the record. The next worker sums them again."""
    (run.folder / _NAME).unlink(missing_ok=True)


class Spending:
    def __init__(self, run: Run) -> None:
        self._run, self._path = run, run.folder / _NAME
        self._unwritten = 0.0

    def add(self, cost: float) -> float:
        """Adds a cost that no status holds yet, and returns the total. What cannot be written now is, the next time."""
        self._unwritten += cost
        if not self._unwritten and (total := self._stored()) is not None:
            return total
        deadline = time.monotonic() + _LOCK_SECONDS
        with suppress(OSError):
            while (lock := try_lock(self._path)) is None and time.monotonic() < deadline:
                time.sleep(0.002)
            if lock is not None:
                # It is overwritten in place, which also works on a full disk.
                with lock, self._path.open("r+b") as file:
                    total = self._total()
                    os.pwrite(file.fileno(), repr(total).ljust(_WIDTH).encode(), 0)
                self._unwritten = 0
                return total
        return self._total()

    def _stored(self) -> float | None:
        try:
            return float(self._path.read_bytes())
        except (OSError, ValueError):
            return None

    def _total(self) -> float:
        stored = self._stored()
        return (self._run.cost_so_far() if stored is None else stored) + self._unwritten
