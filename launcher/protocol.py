"""What the worker and a child tell each other."""

from dataclasses import dataclass, field
from typing import Any

from .hardware.device import Device
from .lane import Shard

# In the output folder.
METRICS_FILE = "metrics.json"
WARNINGS_FILE = "launch-warnings.txt"
CURVES_FILE = "curves.jsonl"
TENSORBOARD_FOLDER = "tensorboard"


@dataclass(frozen=True, kw_only=True)
class LaneCall:
    step: str
    lane: str
    settings: dict[str, Any]
    output: str
    progress_file: str
    attempt: int
    parallel: str
    attention: str
    shard: Shard
    node: Shard
    # The shards' outputs, if the call is to merge them.
    merges: tuple[str, ...]
    kernels: str = "xla"
    # What a device can give, for settings that are "auto".
    memory_bytes: int | None = None
    # The ladder's settings in an attempt that ran out of memory.
    too_large: dict[str, Any] = field(default_factory=dict)
    usage_file: str | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Written as a lane starts, and again as it ends."""

    # The ladder's settings in this attempt, and whether the ladder has lower ones.
    rung: dict[str, Any] = field(default_factory=dict)
    can_lower: bool = False
    device_mib: int | None = None


@dataclass(frozen=True, kw_only=True)
class CheckCall:
    step: str
    # By step: its own, and those of the lanes before it.
    lanes: dict[str, str]
    settings: dict[str, dict[str, Any]]
    parallel: str
    attention: str
    kernels: str
    shard: Shard
    # The card to compile for, with the major version of the CUDA compiler. With none it is CPU devices.
    card: Device | None
    cuda: int
    device_count: int
    memory_bytes: int | None
    # Given where only `Outcome.remedy` is wanted: the scratch memory that the task took on fewer cards.
    known_scratch_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    # Why it would fail, or why there is no telling.
    error: str | None = None
    unknown: str | None = None
    # An error that is not the compiler's may pass, as the hub's do, and is not cached.
    is_lasting: bool = True
    peak_bytes: int = 0
    peak_step: str | None = None
    flops: float = 0
    host_bytes: float = 0
    disk_bytes: float = 0
    # For the settings that are "auto".
    chosen: dict[str, Any] = field(default_factory=dict)
    # If it does not fit: its arrays alone, the same at the foot of the ladder, and the changes with which it fits.
    held_bytes: int = 0
    least_bytes: int = 0
    remedy: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Progress:
    label: str
    done: int
    # Zero where it is not known.
    total: int
    # When the task expects to finish what `label` names, as a Unix time.
    ends: float | None
