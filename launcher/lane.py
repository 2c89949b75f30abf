"""The API for writing a lane: a typed job that the launcher validates, caches and runs in a child process.

A package offers a lane by pointing an entry point of the group `launcher.lanes` at a `Lane`. The launcher imports that
module to read the settings, so heavy libraries belong inside `run`.

Two optional parts let the launcher manage a lane's memory. To *rehearse* is to go through the lane's work with shapes
in place of arrays, which shows whether it compiles and how much memory it needs. A *ladder* lists, for each setting
that changes memory but not the result, the values to try, from the most memory to the least.
"""

import os
import shutil
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, field
from pathlib import Path
from typing import Any

from .base.frozen import frozen, frozen_kw_only
from .base.phases import phase

__all__ = [
    "Context",
    "Curve",
    "Display",
    "Lane",
    "LaneError",
    "Listing",
    "Metrics",
    "Origin",
    "Rehearsal",
    "Scatter",
    "Shard",
    "Unknowable",
    "halvings",
    "link_or_copy",
    "phase",
    "scratch_folder",
    "setting",
]

# A backend sets these for `Context.notice_seconds` and `scratch_folder`. A command may read them too.
NOTICE_VARIABLE = "LAUNCH_NOTICE_SECONDS"
SCRATCH_VARIABLE = "LAUNCH_SCRATCH"

type Metrics = Mapping[str, float | int | str]
# Takes a path to an earlier step's output. Returns that lane's prepared settings, or None if no lane writes it.
type Origin = Callable[[Path], Any]


class LaneError(Exception):
    """A mistake in the user's input. It is shown without a traceback, at the setting `key` if one is given."""

    def __init__(self, message: str, *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class Unknowable(Exception):
    """Raised by a rehearsal that cannot know its shapes yet. The step is reported as not checked, with this reason."""


def setting(
    help: str,
    default: object = MISSING,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    affects_result: bool = True,
) -> Any:
    """A field of a settings dataclass, with the text that `launch lanes` shows and inclusive bounds.

    Pass `affects_result=False` for a setting that changes only speed or memory. Like the settings of a `ladder`, it is
    left out of the cache key, so the lane must be able to resume work that was begun with another value.
    """
    metadata = {"help": help, "minimum": minimum, "maximum": maximum, "affects_result": affects_result}
    return field(default=default, metadata=metadata)


def halvings(size: int) -> list[int]:
    """`size`, then half of it rounded up, and so on down to 1. These are the usual values of a `ladder`."""
    return [size, *halvings(-(-size // 2))] if size > 1 else [size]


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    """Hard-links a file of an earlier output into this one, or copies it if the file system cannot link.

    Either way the file is read-only, as earlier outputs are. For a copy to change, use `shutil.copyfile`.
    """
    Path(destination).unlink(missing_ok=True)
    try:
        Path(destination).hardlink_to(source)
    except OSError:
        shutil.copy2(source, destination)


def scratch_folder(default: Path) -> Path:
    """Where to put large files that need not outlive the process: `default`, unless the backend has a local disk."""
    return Path(os.environ.get(SCRATCH_VARIABLE) or default)


@frozen
class Shard:
    """One of `count` parts into which some work is divided."""

    index: int = 0
    count: int = 1

    def of(self, total: int) -> range:
        """This shard's share of `total` items. The shares are contiguous, and differ in length by at most one."""
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)


def _ignore_progress(label: str, done: int, total: int) -> None:
    pass


def _ignore_log(step: int, **values: float) -> None:
    pass


def _compile_nothing() -> None:
    pass


def _print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@frozen_kw_only
class Context:
    """What a running lane knows. `output` still holds whatever an interrupted attempt left in it."""

    output: Path
    shard: Shard = Shard()
    # This process's place among the nodes of its task. All share `output`, and only the first may write there.
    node: Shard = Shard()
    parallel: str = "replicated"
    # The kernel for attention over whole sequences, "xla" or "cudnn", as the rules chose it for the card.
    attention: str = "xla"
    # "pallas" where the card can run Mosaic GPU kernels, and otherwise "xla".
    kernels: str = "xla"
    # The memory that each card has for arrays, if it is known.
    memory_bytes: int | None = None
    attempt: int = 1
    progress: Callable[[str, int, int], None] = _ignore_progress
    warn: Callable[[str], None] = _print_warning
    # Adds a point to each named curve, as in `log(step, loss=0.3)`, for `launch report` and TensorBoard.
    log: Callable[..., None] = _ignore_log
    # Runs `rehearse` in another thread and compiles its functions on idle cores, unless XLA is autotuning.
    # Call it once the lane's libraries are imported, and before it loads its inputs.
    compile_ahead: Callable[[], None] = _compile_nothing

    @property
    def notice_seconds(self) -> float | None:
        """How soon after a preemption the backend kills the task, if that does not follow `resources.grace`."""
        return float(text) if (text := os.environ.get(NOTICE_VARIABLE)) else None

    def track[Item](self, label: str, items: Sequence[Item]) -> Iterator[Item]:
        """Iterates over `items`, moving the task's progress bar."""
        for done, item in enumerate(items):
            self.progress(label, done, len(items))
            yield item
        self.progress(label, len(items), len(items))

    @contextmanager
    def deferred_stop(self) -> Iterator[threading.Event]:
        """Inside the block, SIGTERM only sets the yielded event, so that the lane can save a checkpoint.

        If the event was set, the task exits when the block ends.
        """
        requested = threading.Event()
        previous = signal.signal(signal.SIGTERM, lambda *_: requested.set())
        try:
            yield requested
        finally:
            signal.signal(signal.SIGTERM, previous)
        if requested.is_set():
            raise SystemExit(128 + signal.SIGTERM)


class Rehearsal(ABC):
    """Compiles a lane's jitted functions for the card and counts their memory, with shapes in place of arrays.

    A placeholder array counts for as long as Python refers to it, as a real array does. So a lane rehearses by doing
    what its `run` does, for one batch.
    """

    # The context that the lane would run with. A rehearsal must not write to its `output`.
    context: Context
    # Whether the devices really exist. False in `launch check`, where libraries such as cuDNN cannot be loaded.
    has_devices: bool

    @property
    @abstractmethod
    def devices(self) -> Sequence[Any]:
        """Use this in place of `jax.devices()`."""

    @abstractmethod
    def origin(self, path: Path) -> Any:
        """The prepared settings of the earlier lane that will write `path`, or None if no lane will."""

    @abstractmethod
    def hold(self, shape: tuple[int, ...], dtype: object, sharding: object = None) -> Any:
        """A `jax.ShapeDtypeStruct` that counts as an array in device memory, by default on the first device."""

    @abstractmethod
    def run(self, step: Any, /, *arguments: object, **options: object) -> Any:
        """Use this in place of calling `step`, a jitted function. Pass static arguments by name.

        Returns placeholders for the results, which count as those of `hold` do.
        """

    @abstractmethod
    def needs(self, *, flops: float = 0, host_bytes: float = 0, disk_bytes: float = 0) -> None:
        """Adds to the estimates of the whole task's arithmetic, host memory and disk space."""


@frozen
class Curve:
    """How `launch report` labels the chart of a value that the lane logs."""

    title: str
    x_label: str = "step"


@frozen
class Scatter:
    """A chart of one metric against another, with a point for each task."""

    title: str
    x_metric: str
    y_metric: str
    x_label: str


@frozen
class Listing:
    """A table in `launch report`, from a JSON file in the output: a list of flat objects, or such objects by name."""

    title: str
    file: str
    # A key by which the rows are sorted.
    largest_first: str | None = None


@frozen_kw_only
class Display:
    """How a lane's results are shown. A command's are shown with the defaults."""

    # The folder in the output that the job is run for, or that file without its suffix. A run's summary ends with it.
    artifact: str | None = "model"
    # By the name given to `Context.log`. Any other curve has its name as its title.
    curves: Mapping[str, Curve] = field(default_factory=dict)
    scatters: tuple[Scatter, ...] = ()
    # A task that did not write the file has no such table.
    listings: tuple[Listing, ...] = ()


@frozen_kw_only
class Lane[Settings]:
    """A kind of job. `settings` is a dataclass, and the contents of each `Path` in it are part of the cache key."""

    summary: str
    settings: type[Settings]
    run: Callable[[Settings, Context], Metrics]
    # Runs in the `launch` process before anything starts, to validate the settings and pin the versions they name.
    # A `Path` that does not exist at that time is an earlier step's output.
    prepare: Callable[[Settings], Settings] | None = None
    # Runs after `prepare`, to refuse settings that do not suit what an earlier step will make.
    check: Callable[[Settings, Origin], None] | None = None
    # Runs after `prepare`, to refuse a run that lacks something, such as weights. `launch check` skips it.
    require: Callable[[Settings], None] | None = None
    # Runs in the `launch` process before a job is queued on a cluster, whose nodes may have no network. It downloads
    # what `run` would, to where `run` will find it.
    download: Callable[[Settings], None] | None = None
    # The variables that the work needs on a machine with none of the user's logins, each with the reason. A backend
    # with such machines refuses a step that does not list them in `secrets`.
    secrets: Callable[[Settings], Mapping[str, str]] | None = None
    # Goes through the lane's work as shapes, for `launch check` and for choosing the settings that are "auto".
    rehearse: Callable[[Settings, Rehearsal], None] | None = None
    # For each setting that changes memory but not the result, its values from the current one down to the one that
    # takes least memory. List first the setting that is cheapest to lower. A setting that is "auto" gets the first
    # value with which the rehearsal fits.
    ladder: Callable[[Settings], Mapping[str, Sequence[object]]] | None = None
    # Combines the outputs of the shards, in order. A lane without it cannot be sharded.
    merge: Callable[[Settings, Sequence[Path], Context], Metrics] | None = None
    # Whether it can run as one process on each of several nodes, over `jax.distributed`. If not, it gets one node.
    spans_nodes: bool = False
    # Distributions that must be installed. Their versions are part of the cache key.
    packages: tuple[str, ...] = ()
    display: Display = field(default_factory=Display)
    # Runs after `prepare`. What it returns is shown as warnings when the run is planned.
    warnings: Callable[[Settings], Sequence[str]] | None = None
