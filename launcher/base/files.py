"""The file operations that all state rests on: write-then-rename, and locks that die with their process."""

import fcntl
import json
import os
from pathlib import Path
from typing import IO, Any

from .errors import LaunchError


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value))


def write_text(path: Path, text: str) -> None:
    # Processes on two machines can have one id.
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        partial.write_text(text)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def flush_folder(folder: Path) -> None:
    """Before a rename says that the folder is whole. A full network disk may report its error only here."""
    for parent, _, names in folder.walk():
        for path in (parent / name for name in names):
            if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    os.fsync(file.fileno())


def try_lock(path: Path, *, shared: bool = False, wait: bool = False) -> IO[bytes] | None:
    """The open file holds the lock until every copy of it is closed. None if someone else holds it."""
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
