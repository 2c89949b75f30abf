"""Following a long log, although Modal's client reads only whole files.

The coordinator copies what a log has grown by into a small file, a piece. A reader that has kept up reads only those.
"""

import bisect
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ...store.records import State
from ...store.runs import Run
from .records import Summary

# A shorter log is not worth more files on the volume.
_SHORTEST_LOG_BYTES = 16 * 1024
_LARGEST_PIECE_BYTES = 64 * 2**20
_MOST_PIECES = 16


def _piece(log: Path, start: int) -> Path:
    return log.with_name(f"{log.name}.from-{start}")


def cut_piece(run: Run, task_id: str, summary: Summary) -> None:
    """Brings the summary's record of the task's log up to date."""
    log, start = run.log(task_id), summary.log_bytes.get(task_id, 0)
    if (size := log.stat().st_size) == summary.log_bytes.get(task_id):
        return
    before = summary.log_pieces.pop(task_id, ())
    # A cache hit replaces the log.
    if (
        _SHORTEST_LOG_BYTES <= start < size <= start + _LARGEST_PIECE_BYTES
        and run.status(task_id).state != State.CACHED
    ):
        with log.open("rb") as file:
            file.seek(start)
            _piece(log, start).write_bytes(file.read(size - start))
        summary.log_pieces[task_id] = (*before, start)[-_MOST_PIECES:]
    summary.log_bytes[task_id] = size
    for dropped in set(before).difference(summary.log_pieces.get(task_id, ())):
        _piece(log, dropped).unlink(missing_ok=True)


def append_pieces(log: Path, starts: Sequence[int], read: Callable[[Path], bytes]) -> bool:
    """Extends the copy of a log on this machine. Returns False if the pieces do not reach back to its end."""
    if not (log.exists() and (after := bisect.bisect_right(starts, log.stat().st_size))):
        return False
    with log.open("r+b") as file:
        for start in starts[after - 1 :]:
            try:
                # By position, so that two readers of one log write the same bytes to the same place.
                os.pwrite(file.fileno(), read(_piece(log, start)), start)
            except FileNotFoundError:
                return False
    return True
