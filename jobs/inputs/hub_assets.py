"""Answers that take seconds to get and never change, kept in the hub client's folder for other libraries' files."""

import fcntl
import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

from launcher.lane import LaneError


def remembered[Answer](question: object, compute: Callable[[], Answer]) -> Answer:
    """The JSON value that `compute` gives. `question` holds all that it depends on, its format's version included."""
    from huggingface_hub.constants import HF_ASSETS_CACHE  # The base install lacks it: see the note in models.py.

    path = Path(HF_ASSETS_CACHE, "launch", f"{hashlib.sha256(json.dumps(question).encode()).hexdigest()}.json")
    with ExitStack() as stack:
        # Waits for the answer that another thread or process is getting. Without the lock, both would only get it.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        return _read_or_compute(path, compute)


def file_digest(path: Path) -> str:
    """Stands for a file's content in a question."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise LaneError(f"cannot read {path} ({error.strerror}). Restore it, or correct its permissions.") from None


def _read_or_compute[Answer](path: Path, compute: Callable[[], Answer]) -> Answer:
    with suppress(OSError, ValueError):
        return cast(Answer, json.loads(path.read_bytes()))
    text = json.dumps(compute())
    # A folder that cannot be written costs only time.
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as unfinished:
            unfinished.write(text)
        Path(unfinished.name).replace(path)
    return cast(Answer, json.loads(text))
