"""Atomic writes and file locks. All of the launcher's stored state relies on these two."""

import fcntl
import glob
import json
import os
from pathlib import Path
from typing import IO

from .errors import LaunchError
from .typed import structure, unstructure


def read_json[Record](kind: type[Record], path: Path) -> Record:
    """Raises `ValueError` if the file is not JSON, and `BadValue` if it does not hold a `kind`."""
    return structure(kind, json.loads(path.read_bytes()))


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


def flush_folder(folder: Path) -> None:
    """Forces every file in the folder to disk. Call it before the rename that marks the folder as complete.

    A full network disk may report its error only at this point.
    """
    for parent, _, names in folder.walk():
        for path in (parent / name for name in names):
            if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    os.fsync(file.fileno())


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
