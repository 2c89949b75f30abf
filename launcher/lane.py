"""The API for writing a lane: a typed job that the launcher validates, caches and runs in a child process.

A package offers a lane by pointing an entry point of the group `launcher.lanes` at a `Lane`. The launcher imports that
module to read the settings, so heavy libraries belong inside `run`.
"""

import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any

__all__ = ["Context", "Lane", "LaneError", "Metrics", "Shard", "link_or_copy", "setting"]

type Metrics = Mapping[str, float | int | str]


class LaneError(Exception):
    """A fault in the user's input. It is shown without a traceback, against the setting `key` if one is given."""

    def __init__(self, message: str, *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


def setting(help: str, default: Any = MISSING, *, minimum: float | None = None, maximum: float | None = None) -> Any:
    """A field of a settings dataclass, with the text that `launch lanes` shows and inclusive bounds."""
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    """Puts a file of an earlier output into this one, at no cost in space where the file system has hard links."""
    Path(destination).unlink(missing_ok=True)
    try:
        Path(destination).hardlink_to(source)
    except OSError:
        shutil.copy2(source, destination)


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def of(self, total: int) -> range:
        """This shard's share of `total` items. The shares are contiguous, and differ in length by at most one."""
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)


def _ignore_progress(label: str, done: int, total: int) -> None:
    pass


def _print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a running lane knows. `output` still holds whatever an interrupted attempt left in it."""

    output: Path
    shard: Shard = Shard()
    # This process among those of a task on several nodes. They share `output`, and only the first may write there.
    node: Shard = Shard()
    parallel: str = "replicated"
    # The kernel for attention over whole sequences, "xla" or "cudnn", as the rules chose it for the card.
    attention: str = "xla"
    attempt: int = 1
    progress: Callable[[str, int, int], None] = _ignore_progress
    warn: Callable[[str], None] = _print_warning

    def track[Item](self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        """Iterates over `items`, moving the task's progress bar."""
        for done, item in enumerate(items):
            self.progress(label, done, len(items))
            yield item
        self.progress(label, len(items), len(items))

    @contextmanager
    def deferred_stop(self) -> Iterator[threading.Event]:
        """Turns a request to stop into an event, so the block can save a checkpoint. The task ends on leaving it."""
        requested = threading.Event()
        previous = signal.signal(signal.SIGTERM, lambda *_: requested.set())
        try:
            yield requested
        finally:
            signal.signal(signal.SIGTERM, previous)
        if requested.is_set():
            raise SystemExit(128 + signal.SIGTERM)


@dataclass(frozen=True, kw_only=True)
class Lane[Settings]:
    """`settings` is a dataclass. The contents of each `Path` in it are part of the cache key."""

    summary: str
    settings: type[Settings]
    run: Callable[[Settings, Context], Metrics]
    # Runs in the `launch` process before anything starts, to check the settings and pin what they name.
    # A `Path` that does not exist at that time is an earlier step's output.
    prepare: Callable[[Settings], Settings] | None = None
    # Runs after `prepare`, to refuse settings that do not suit what an earlier step will make. Its second argument
    # gives the prepared settings of the lane whose output a `Path` is, or None.
    check: Callable[[Settings, Callable[[Path], Any]], None] | None = None
    # Combines the outputs of the shards, in order. A lane without it cannot be sharded.
    merge: Callable[[Settings, Sequence[Path], Context], Metrics] | None = None
    # It can run as one process on each of several nodes, over `jax.distributed`. Any other lane gets one node.
    spans_nodes: bool = False
    # Distributions that must be installed. Their versions are part of the cache key.
    packages: tuple[str, ...] = ()
