"""The records that the launcher and a child process exchange as JSON files.

The child is the process that runs or rehearses a lane. `lane.py` defines rehearsals and ladders.
"""

from dataclasses import field
from pathlib import Path
from typing import ClassVar

from .base.frozen import frozen_kw_only
from .hardware.device import Device
from .lane import Context, Shard

# Files that a child writes in its output folder.
METRICS_FILE = "metrics.json"
WARNINGS_FILE = "launch-warnings.txt"
CURVES_FILE = "curves.jsonl"
TENSORBOARD_FOLDER = "tensorboard"


@frozen_kw_only
class Call:
    """What a child is told both to run a lane and to rehearse it."""

    step: str
    parallel: str
    attention: str
    kernels: str = "xla"
    shard: Shard
    # The memory that one device has for arrays. Settings that are "auto" are chosen to fit it.
    memory_bytes: int | None = None

    def context(self, output: Path) -> Context:
        shared = ("parallel", "attention", "kernels", "shard", "memory_bytes")
        return Context(output=output, **{name: getattr(self, name) for name in shared})


@frozen_kw_only
class LaneCall(Call):
    """Tells a child which lane to run, and how."""

    lane: str
    settings: dict[str, object]
    output: str
    progress_file: str
    attempt: int
    node: Shard
    # The shards' output folders, if the child is to merge them and not to run the lane.
    merges: tuple[str, ...]
    # The memory settings of an earlier attempt that ran out of memory. This attempt starts below them.
    too_large: dict[str, object] = field(default_factory=dict)
    # What each `${output:STEP}` in the settings stands for, by step name.
    folders: dict[str, str] = field(default_factory=dict)
    usage_file: str | None = None
    # The names of the variables whose values the child hides in its progress, warnings and curves.
    secrets: tuple[str, ...] = ()


@frozen_kw_only
class Usage:
    """What a child reports about its use of memory and time. It is written as the lane starts, goes on and ends."""

    former_names: ClassVar = {"rung": "memory_settings"}

    # The values that this attempt took from the lane's ladder, and whether the ladder has lower ones.
    memory_settings: dict[str, object] = field(default_factory=dict)
    can_lower: bool = False
    # The peak on the fullest device.
    device_mib: int | None = None
    # When the child was ready to load the lane, as a Unix time, and its seconds by phase since then.
    began: float | None = None
    phases: dict[str, float] = field(default_factory=dict)


@frozen_kw_only
class CheckCall(Call):
    """Tells a child which step to rehearse for `launch check`, and for what hardware."""

    # Lane names and settings by step name, for this step and for the lane steps whose outputs lead to it.
    lanes: dict[str, str]
    settings: dict[str, dict[str, object]]
    # The card to compile for, or None for CPU devices. `cuda` is the major version of the CUDA compiler.
    card: Device | None
    cuda: int
    device_count: int
    # The scratch memory that the same task took on fewer cards. If set, only `Outcome.remedy` is worked out.
    known_scratch_bytes: int | None = None


@frozen_kw_only
class Outcome:
    """The result of one rehearsal for `launch check`."""

    former_names: ClassVar = {"peak_step": "peak_function"}

    # Why the task would fail.
    error: str | None = None
    # Why the task cannot be checked.
    unknown: str | None = None
    # Whether the outcome may be cached. Errors other than the compiler's, such as a model hub's, may be temporary.
    is_lasting: bool = True
    peak_bytes: int = 0
    # The name of the compiled function in which the peak is reached.
    peak_function: str | None = None
    flops: float = 0
    host_bytes: float = 0
    disk_bytes: float = 0
    # The values picked for the settings that are "auto".
    chosen: dict[str, object] = field(default_factory=dict)
    # The rest is set only if the task does not fit. This is the peak of its arrays alone, without scratch memory.
    held_bytes: int = 0
    # The same, at the lowest settings of the lane's ladder.
    least_bytes: int = 0
    # The changes of settings with which the task fits, if there are any.
    remedy: dict[str, object] | None = None


@frozen_kw_only
class Progress:
    """The state of a task's progress bar."""

    label: str
    done: int
    # Zero if the total is not known.
    total: int
    # When the task expects to finish what `label` names, as a Unix time.
    ends: float | None
    # What a command last logged in its curves, by name.
    values: dict[str, float] = field(default_factory=dict)
