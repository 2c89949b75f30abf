"""The typed form of a spec, and of the tasks that it expands to."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from enum import StrEnum
from typing import Any

from ..base.frozen import frozen_kw_only
from ..base.typed import OUTPUT_PREFIX, THIS_STEP, Plain
from ..base.units import Duration, SharedMemory, Size
from ..hardware.target import GpuRequest
from ..lane import Shard, setting
from .gathers import Gather
from .rule_choices import Rewrites, RuleChoices

_OUTPUT_REFERENCE = re.compile(re.escape(OUTPUT_PREFIX) + r"([^}]*)\}")


class Parallel(StrEnum):
    """How a task's work is divided among its cards."""

    REPLICATED = "replicated"
    DATA = "data"
    TENSOR = "tensor"
    FSDP = "fsdp"


@frozen_kw_only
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
        """The same resources for a lane that cannot span nodes."""
        return replace(self, nodes=1, parallel=self.parallel if self.gpu.count > 1 else Parallel.REPLICATED)


@frozen_kw_only
class Retry:
    """Further attempts allowed, by the cause of the failure."""

    failed: int = setting("", 0, minimum=0)
    # By default, a lane is retried for as long as its ladder has lower memory settings.
    oom: int | None = setting("", None, minimum=0)
    # By default, the number depends on whether the task saved a checkpoint.
    timeout: int | None = setting("", None, minimum=0)
    preempted: int = setting("", 3, minimum=0)
    lost: int = setting("", 1, minimum=0)


@frozen_kw_only
class Options:
    """What a spec may set for all its steps, and a step for itself."""

    resources: Resources = field(default_factory=Resources)
    env: dict[str, str] = field(default_factory=dict)
    retry: Retry = field(default_factory=Retry)
    rewrites: Rewrites = field(default_factory=Rewrites)
    rules: RuleChoices = field(default_factory=RuleChoices)
    # The Python interpreter that a command ends up running, for when the command line does not show it. With
    # `requirements`, the one that their environment is made from.
    python: str | None = None
    # A command's own packages: lines of a requirements file, or the path of a file that declares them.
    requirements: tuple[str, ...] | str | None = None
    # The container that a command runs in, and its working folder.
    image: str | None = None
    cwd: str | None = None
    # Names of environment variables that are passed to the task and never stored.
    secrets: tuple[str, ...] = ()


@frozen_kw_only
class Task:
    """One process to run: a step at one sweep point, or one shard of that."""

    id: str
    step: str
    # The sweep values of this task. If several points share the task, only the values that they all have.
    point: dict[str, Plain] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    lane: str | None = None
    settings: dict[str, object] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    cache: bool = False
    # The files and folders whose contents are part of the cache key.
    files: tuple[str, ...] = ()
    # The globs among the step's `inputs`. What they matched is in `files`.
    input_globs: tuple[str, ...] = ()
    # The paths and globs of a command's code, or None for the project's.
    code: tuple[str, ...] | None = None
    # The names of the lane's settings that change only speed or memory, and so are no part of the cache key.
    speed_settings: tuple[str, ...] = ()
    # The ids of all the tasks that must finish first, and of those among them that the step's `needs` lists.
    needs: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()
    # The ids of the tasks whose output this one reads, by step name.
    inputs: dict[str, str] = field(default_factory=dict)
    shard: Shard | None = None
    # The ids of the shards, if this task combines them.
    merges: tuple[str, ...] = ()
    # Its `${outputs:...}` and `${best:...}`, by the name in their `${output:NAME}`.
    gathers: dict[str, Gather] = field(default_factory=dict)
    # How many of the first `needs` are only gathered. They have to end before it starts, and need not succeed.
    optional_needs: int = 0
    # Whether it runs even if its output is in the cache, which it then replaces.
    is_forced: bool = False
    # The name of the virtual environment for its `requirements`, which is a hash of what they said when it was planned.
    environment: str | None = None

    @property
    def required(self) -> tuple[str, ...]:
        """The ids of the tasks that must succeed first."""
        return self.needs[self.optional_needs :]

    @property
    def label(self) -> str:
        return f"{self.id} ({describe_point(self.point)})" if self.point else self.id


def describe_point(point: Mapping[str, object]) -> str:
    return " ".join(f"{key.removeprefix('vars.')}={value}" for key, value in point.items())


def map_text(value: object, change: Callable[[str], object]) -> Any:
    """A copy of nested data with `change` applied to every string. Tuples become lists."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    return [map_text(item, change) for item in value] if isinstance(value, (list, tuple)) else value


def referenced_steps(value: object) -> list[str]:
    """The name of the step in each `${output:STEP}` in nested data."""
    if not value or OUTPUT_PREFIX not in repr(value):
        return []
    steps: list[str] = []
    map_text(value, lambda text: steps.extend(_OUTPUT_REFERENCE.findall(text)))
    return [step for step in steps if step != THIS_STEP]


def fill_outputs(value: object, folders: Mapping[str, str]) -> Any:
    """Replaces each `${output:STEP}` in nested data with that step's entry in `folders`.

    The task's own output is filled only if `folders` has `THIS_STEP`, so that it can stay a placeholder in a cache key.
    """

    def folder(match: re.Match[str]) -> str:
        return folders.get(THIS_STEP, match[0]) if match[1] == THIS_STEP else folders[match[1]]

    return map_text(value, lambda text: _OUTPUT_REFERENCE.sub(folder, text))


def keyed_tasks(tasks: Sequence[Task]) -> set[str]:
    """The ids of the tasks that get a cache key: the cached ones, and those that a task with a key lists in `needs`."""
    keyed: set[str] = set()
    for task in reversed(tasks):
        if task.cache or task.id in keyed:
            keyed |= {task.id, *task.follows}
    return keyed
