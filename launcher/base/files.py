"""Atomic writes and file locks. All of the launcher's stored state relies on these two."""

import errno
import fcntl
import glob
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .errors import BadValue, Damaged, LaunchError
from .secrets import hide
from .text import shorten
from .typed import structure, unstructure

_STALE_TRIES = 20


def open_regular(path: Path) -> IO[bytes]:
    """Opens a file to read. Raises `OSError` for a pipe or a device, whose reading might never end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return os.fdopen(descriptor, "rb")


def _read_replaceable(path: Path) -> bytes:
    """On NFS, reading a file that another host has just replaced gives ESTALE. Opening it again finds the new one."""
    for _ in range(_STALE_TRIES):
        try:
            with open_regular(path) as file:
                return file.read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(0.1)
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))


def look_again(*folders: Path) -> None:
    """Opening a folder makes NFS ask its server about it, and so forget which files it had or lacked before."""
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def read_json[Record](kind: type[Record], path: Path) -> Record:
    """Raises `Damaged` if the file does not hold a `kind`, and `FileNotFoundError` if there is none."""
    with reading_record(path) as data:
        return structure(kind, data)


@contextmanager
def reading_record(path: Path) -> Iterator[object]:
    """Yields the file's JSON. A `ValueError` or a `BadValue` in the block becomes a `Damaged` that names the file."""
    try:
        data = json.loads(_read_replaceable(path))
        if data is None:
            raise ValueError("it holds nothing")
        yield data
    except OSError as error:
        # Any other error, such as too many open files, says nothing about the record.
        if error.errno not in (errno.EINVAL, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            raise
        raise Damaged(f"{path} is damaged ({error.strerror}).") from None
    except (ValueError, BadValue, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({shorten(hide(str(error)), 200).rstrip('.')}).") from None


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(unstructure(value)))


def write_text(path: Path, text: str) -> None:
    """Writes a temporary file and renames it, so that a reader never sees half of the text."""
    # The suffix is random because processes on two machines that share the folder can have the same process id.
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        partial.write_text(text)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def expand_glob(pattern: str, directory: Path) -> list[str]:
    """The absolute paths that a path or a glob stands for, in order of name. `**` spans folders."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (this one never raises)
    if pattern and os.path.exists(directory / pattern):  # noqa: PTH110 (nor does this)
        return [str(directory / pattern)]
    return sorted(str(directory / name) for name in glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207


def private_folder(name: str) -> Path:
    """A folder that all of this user's processes on the machine find, whatever their TMPDIR, and that no other has."""
    folder = Path(f"/tmp/{name}-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise LaunchError(f"{folder} belongs to another user, or others may write to it. Have it removed.")
    return folder


def try_lock(path: Path, *, shared: bool = False, wait: bool = False) -> IO[bytes] | None:
    """Locks `path` and returns the open file, or None if another process holds the lock.

    The lock lasts until every copy of the file descriptor is closed, so a process that dies releases it.
    """
    file = path.open("rb" if shared else "ab")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        file.close()
        return None
    except OSError as error:
        file.close()
        fix = "Mount it with locks, as with Lustre's `flock`, or set LAUNCH_HOME to a folder elsewhere."
        raise LaunchError(f"cannot lock {path}: {error.strerror}. {fix}") from None
    return file
