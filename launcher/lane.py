"""The API for writing a lane: a typed job that the launcher validates, caches and runs in a child process.

A package offers a lane by pointing an entry point of the group `launcher.lanes` at a `Lane`. The launcher imports that
module to read the settings, so heavy libraries belong inside `run`.
"""

import shutil
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any

__all__ = [
    "Context",
    "Curve",
    "Display",
    "Lane",
    "LaneError",
    "Metrics",
    "Origin",
    "Rehearsal",
    "Scatter",
    "Shard",
    "Unknowable",
    "halvings",
    "link_or_copy",
    "setting",
]

type Metrics = Mapping[str, float | int | str]
# Gives the prepared settings of the lane whose output a path is, or None if no lane makes it.
type Origin = Callable[[Path], Any]


class LaneError(Exception):
    """A fault in the user's input. It is shown without a traceback, against the setting `key` if one is given."""

    def __init__(self, message: str, *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class Unknowable(Exception):
    """A rehearsal cannot tell the shapes yet. The step is reported as not checked, with this reason."""


def setting(help: str, default: Any = MISSING, *, minimum: float | None = None, maximum: float | None = None) -> Any:
    """A field of a settings dataclass, with the text that `launch lanes` shows and inclusive bounds."""
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


def halvings(size: int) -> list[int]:
    """From `size` down to 1, for a lane's `ladder`."""
    return [size, *halvings(-(-size // 2))] if size > 1 else [size]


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


def _ignore_curves(step: int, **values: float) -> None:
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
    # "pallas" where the card can run Mosaic GPU kernels, and otherwise "xla".
    kernels: str = "xla"
    # What each of the cards can give to arrays, if that is known.
    memory_bytes: int | None = None
    attempt: int = 1
    progress: Callable[[str, int, int], None] = _ignore_progress
    warn: Callable[[str], None] = _print_warning
    # As in `log(step, loss=0.3)`: a point of each named curve, for `launch report` and TensorBoard.
    log: Callable[..., None] = _ignore_curves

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


class Rehearsal(ABC):
    """Runs a lane's JAX programs as shapes: each is compiled for the card, and its memory is counted.

    An array counts for as long as Python refers to it, as a real one does. So a lane rehearses by doing what `run`
    does, for one batch.
    """

    # Its `output` is not to be written.
    context: Context
    # False in `launch check`, where no library such as cuDNN can be loaded.
    has_devices: bool

    @property
    @abstractmethod
    def devices(self) -> Sequence[Any]:
        """In place of `jax.devices()`."""

    @abstractmethod
    def origin(self, path: Path) -> Any:
        """The prepared settings of the lane whose output `path` will be, or None."""

    @abstractmethod
    def hold(self, shape: tuple[int, ...], dtype: Any, sharding: Any = None) -> Any:
        """A `jax.ShapeDtypeStruct` in place of an array on the devices. With no `sharding` it is on the first."""

    @abstractmethod
    def run(self, step: Any, /, *arguments: Any, **options: Any) -> Any:
        """In place of calling the jitted `step`. Its results are held. Give its static arguments by name."""

    @abstractmethod
    def needs(self, *, flops: float = 0, host_bytes: float = 0, disk_bytes: float = 0) -> None:
        """Adds to the estimates for the whole task."""


@dataclass(frozen=True)
class Curve:
    """How `launch report` labels the chart of a value that the lane logs."""

    title: str
    x_label: str = "step"


@dataclass(frozen=True)
class Scatter:
    """A chart of one metric against another, with a point for each task."""

    title: str
    x_metric: str
    y_metric: str
    x_label: str


@dataclass(frozen=True, kw_only=True)
class Display:
    """How a lane's results are shown. A command's are shown with the defaults."""

    # A folder in the output that the job is run for. A run's summary ends with its path.
    artifact: str | None = "model"
    # By the name given to `Context.log`. Any other curve has its name as its title.
    curves: Mapping[str, Curve] = field(default_factory=dict)
    scatters: tuple[Scatter, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Lane[Settings]:
    """`settings` is a dataclass. The contents of each `Path` in it are part of the cache key."""

    summary: str
    settings: type[Settings]
    run: Callable[[Settings, Context], Metrics]
    # Runs in the `launch` process before anything starts, to check the settings and pin what they name.
    # A `Path` that does not exist at that time is an earlier step's output.
    prepare: Callable[[Settings], Settings] | None = None
    # Runs after `prepare`, to refuse settings that do not suit what an earlier step will make.
    check: Callable[[Settings, Origin], None] | None = None
    # Runs after `prepare`, to refuse the lack of something that `run` needs and `rehearse` does not, such as weights.
    require: Callable[[Settings], None] | None = None
    # Offers the lane's programs to `launch check`.
    rehearse: Callable[[Settings, Rehearsal], None] | None = None
    # The settings that change memory and not the result, the cheapest to lower first. Each has its values from the
    # given one to the one that takes least. A setting that is "auto" gets the first value that the rehearsal fits.
    ladder: Callable[[Settings], Mapping[str, Sequence[Any]]] | None = None
    # Combines the outputs of the shards, in order. A lane without it cannot be sharded.
    merge: Callable[[Settings, Sequence[Path], Context], Metrics] | None = None
    # It can run as one process on each of several nodes, over `jax.distributed`. Any other lane gets one node.
    spans_nodes: bool = False
    # Distributions that must be installed. Their versions are part of the cache key.
    packages: tuple[str, ...] = ()
    display: Display = field(default_factory=Display)
