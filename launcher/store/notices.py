"""Two facts about a run that have to be stored even on a full disk: that it is cancelled, and that the disk was full.

Each is the name of an empty file. The files are made when the run is submitted, and a rename needs no space or inode.
"""

import errno
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..rules.failures import DISK_FULL, NO_INODES, OVER_QUOTA, Diagnosis
from .records import Cause, State, TaskStatus
from .runs import Run

_CANCEL_RESERVE = "reserve.cancel"
_FULL_RESERVE = "reserve.full"
_FULL_NAMES = {DISK_FULL: "full.space", NO_INODES: "full.inodes", OVER_QUOTA: "full.quota"}


def shortage(error: BaseException, folder: Path) -> Diagnosis | None:
    """What the disk of `folder` has run out of, if that is what the error means."""
    number = getattr(error, "errno", None)
    if number != errno.ENOSPC:
        return OVER_QUOTA if number == errno.EDQUOT else None
    with suppress(OSError):
        # A file system with no fixed number of inodes reports a total of zero.
        if (disk := os.statvfs(folder)).f_files and not disk.f_favail:
            return NO_INODES
    return DISK_FULL


def clear_notices(run: Run) -> None:
    """For a run that starts again."""
    for path in (run.cancel_request, *(run.folder / name for name in _FULL_NAMES.values())):
        path.unlink(missing_ok=True)
    shutil.rmtree(run.task_cancel_requests, ignore_errors=True)


def reserve_notices(run: Run) -> None:
    for name in (_CANCEL_RESERVE, _FULL_RESERVE):
        (run.folder / name).touch()


def _post(reserve: Path, notice: Path) -> None:
    if not notice.exists():
        try:
            reserve.rename(notice)
        except FileNotFoundError:
            notice.touch()


def note_cancel(run: Run) -> None:
    """Raises no error for a full disk, since the caller must go on to stop the run's processes."""
    try:
        _post(run.folder / _CANCEL_RESERVE, run.cancel_request)
    except OSError as error:
        if not shortage(error, run.folder):
            raise


def note_task_cancels(run: Run, task_ids: Iterable[str]) -> None:
    """Unlike the cancel of a whole run, this needs space on the disk."""
    run.task_cancel_requests.mkdir(exist_ok=True)
    for task_id in task_ids:
        (run.task_cancel_requests / task_id).touch()


def note_full_disk(run: Run, error: OSError) -> None:
    """For an error that kept a status from being written. Raises it again unless the disk is full."""
    if (diagnosis := shortage(error, run.folder)) is None:
        raise error
    with suppress(OSError):
        _post(run.folder / _FULL_RESERVE, run.folder / _FULL_NAMES[diagnosis])


def failed_on_full_disk(run: Run, status: TaskStatus) -> TaskStatus | None:
    """The end of a task that recorded none, if the disk has been too full for that since the run was last submitted."""
    for diagnosis, name in _FULL_NAMES.items():
        if (run.folder / name).exists():
            detail = f"there was no space for its status in {run.home.path}"
            return replace(status, state=State.FAILED, cause=Cause.FAILED, detail=detail, diagnosis=diagnosis)
    return None
