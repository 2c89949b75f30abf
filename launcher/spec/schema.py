"""The typed form of a spec, and of the tasks that it expands to."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from ..base.typed import OUTPUT_PREFIX
from ..base.units import Duration, SharedMemory, Size
from ..hardware.target import GpuRequest
from ..lane import Shard, setting
from .rule_choices import Rewrites, RuleChoices

_OUTPUT_REFERENCE = re.compile(re.escape(OUTPUT_PREFIX) + r"([^}]*)\}")


class Parallel(StrEnum):
    REPLICATED = "replicated"
    DATA = "data"
    TENSOR = "tensor"
    FSDP = "fsdp"


@dataclass(frozen=True, kw_only=True)
class Resources:
    gpu: GpuRequest = field(default_factory=GpuRequest)
    parallel: Parallel = Parallel.DATA
    cpus: int | None = setting("CPUs to reserve", None, minimum=1)
    memory: Size | None = None
    time: Duration | None = None
    grace: Duration = field(default_factory=lambda: Duration(10))
    nodes: int = setting("machines", 1, minimum=1)
    cpu_fallback: bool = False
    shared_memory: SharedMemory | None = None

    def on_one_node(self) -> "Resources":
        return replace(self, nodes=1, parallel=self.parallel if self.gpu.count > 1 else Parallel.REPLICATED)


@dataclass(frozen=True, kw_only=True)
class Retry:
    """Further attempts allowed, by the cause of the failure."""

    failed: int = setting("", 0, minimum=0)
    # By default, for as long as a lane's ladder has lower settings.
    oom: int | None = setting("", None, minimum=0)
    # By default it depends on whether the child saved a checkpoint.
    timeout: int | None = setting("", None, minimum=0)
    preempted: int = setting("", 3, minimum=0)
    lost: int = setting("", 1, minimum=0)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a spec may set for all its steps, and a step for itself."""

    resources: Resources = field(default_factory=Resources)
    env: dict[str, str] = field(default_factory=dict)
    retry: Retry = field(default_factory=Retry)
    rewrites: Rewrites = field(default_factory=Rewrites)
    rules: RuleChoices = field(default_factory=RuleChoices)
    # The interpreter that a command runs, where its words do not show that.
    python: str | None = None
    # Names of variables whose values are never written down.
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Task:
    id: str
    step: str
    # The sweep values on which all the points that share this task agree.
    point: dict[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    lane: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    cache: bool = False
    # The files and folders whose contents are part of the cache key.
    files: tuple[str, ...] = ()
    # The ids of all the tasks that come first, and by step name those whose output is read.
    needs: tuple[str, ...] = ()
    inputs: dict[str, str] = field(default_factory=dict)
    shard: Shard | None = None
    # The ids of the shards, if this task combines them.
    merges: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        point = " ".join(f"{key.removeprefix('vars.')}={value}" for key, value in self.point.items())
        return f"{self.id} ({point})" if point else self.id


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def referenced_steps(value: Any) -> list[str]:
    steps: list[str] = []
    if OUTPUT_PREFIX in repr(value):
        map_text(value, lambda text: steps.extend(_OUTPUT_REFERENCE.findall(text)))
    return steps


def fill_outputs(value: Any, folders: dict[str, str]) -> Any:
    return map_text(value, lambda text: _OUTPUT_REFERENCE.sub(lambda match: folders[match[1]], text))
