"""The two file operations that all state rests on: write-then-rename, and locks that die with their process."""

import fcntl
import json
import os
from pathlib import Path
from typing import IO, Any


def write_json(path: Path, value: Any) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """The open file holds the lock until every copy of it is closed. None if someone else holds it."""
    file = path.open("rb" if shared else "ab")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
