"""What the worker and a child tell each other."""

from dataclasses import dataclass
from typing import Any

from ..lane import Shard

# In the output folder.
METRICS_FILE = "metrics.json"
WARNINGS_FILE = "launch-warnings.txt"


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


@dataclass(frozen=True, kw_only=True)
class Progress:
    label: str
    done: int
    # Zero where it is not known.
    total: int
    # When the task expects to finish what `label` names, as a Unix time.
    ends: float | None
