"""The right to write a task's status and output, which a later worker takes from an earlier one.

A scheduler starts a job again when its node stops answering, and the old worker may wake up at any time after that. So
each worker has a folder of its own, and its writes go through that folder. Renaming the folder makes them all fail,
with no moment between a check and a write.
"""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

from ..base.frozen import frozen
from ..store.runs import Run

_NAME = re.compile(r"worker\.(\d+)\.(\d+)(?:\.(revoked|ended))?")

# The number of the run's submission, and how often the job has been restarted. A later worker has a higher rank.
type Rank = tuple[int, int]


class Superseded(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ENOENT, "a later attempt has taken this task over")


def _leases(task_folder: Path) -> list[tuple[Rank, str | None, Path]]:
    """Each with its rank, and with "revoked" or "ended" unless it is held."""
    with suppress(FileNotFoundError, NotADirectoryError):
        names = filter(None, (_NAME.fullmatch(path.name) for path in task_folder.iterdir()))
        return [((int(name[1]), int(name[2])), name[3], task_folder / name[0]) for name in names]
    return []


def _mark(lease: Path, state: str) -> None:
    with suppress(FileNotFoundError):
        lease.rename(lease.with_name(f"{lease.name.removesuffix('.revoked')}.{state}"))


def revoke(task_folder: Path, below: Rank | None = None) -> None:
    for rank, state, path in _leases(task_folder):
        if state is None and (below is None or rank < below):
            _mark(path, "revoked")


class Lease:
    def __init__(self, task_folder: Path, rank: Rank) -> None:
        """Takes the task from all earlier workers. Raises `Superseded` if a later one has had it."""
        self.name, self._rank = ".".join(map(str, rank)), rank
        self._folder = task_folder / f"worker.{self.name}"
        self._folder.mkdir(parents=True, exist_ok=True)
        if any(other > rank for other, _, _ in _leases(task_folder)):
            self.release()
            raise Superseded
        revoke(task_folder, below=rank)

    @property
    def is_held(self) -> bool:
        return self._folder.is_dir()

    def check(self) -> None:
        if not self.is_held:
            raise Superseded

    def abandoned(self) -> list[Path]:
        """The leases of earlier workers that never said that their processes had ended."""
        return [path for rank, state, path in _leases(self._folder.parent) if state == "revoked" and rank < self._rank]

    def forget_abandoned(self) -> None:
        for path in self.abandoned():
            _mark(path, "ended")

    def guard(self, path: Path) -> Path:
        """Another way to `path`, which leads nowhere once the lease is gone."""
        folder = self._folder.resolve()
        return folder / os.path.relpath(path.parent.resolve() / path.name, folder)

    def write_text(self, path: Path, text: str) -> None:
        staged = self._folder / path.name
        try:
            staged.write_text(text)
            staged.replace(path)
        except OSError:
            self.check()
            raise

    def release(self) -> None:
        """For when none of the worker's processes is left. The folder stays, so that no earlier worker comes back."""
        with suppress(OSError):
            _mark(self._folder, "ended")


@frozen
class LeasedRun(Run):
    """A run as one worker sees it: `set_status` raises `Superseded` once that worker has lost its task."""

    lease: Lease

    def _write_status(self, path: Path, text: str) -> None:
        self.lease.write_text(path, text)
