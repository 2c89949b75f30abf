"""What is stored about a run. A field added later needs a default, so that older records still open."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ..rules.failures import Diagnosis
from ..rules.plan import Plan
from ..spec.schema import Task

FORMAT = 1


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    CACHED = "cached"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"

    @property
    def is_done(self) -> bool:
        return self in (State.SUCCEEDED, State.CACHED)

    @property
    def is_active(self) -> bool:
        return self in (State.PENDING, State.RUNNING)


class Cause(StrEnum):
    FAILED = "failed"
    OOM = "oom"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    LOST = "lost"


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Where the copies of a remote run's code and inputs are, relative to the state folder."""

    directory: str
    # The folder that was copied.
    root: str
    # By the path that a task names.
    moved: dict[str, str]
    # Copies of the project's folders that are on Python's path.
    python_path: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format: int = FORMAT
    name: str
    spec: str
    # Where commands run, unless there is a snapshot.
    directory: str
    backend: str
    created: float
    tasks: tuple[Task, ...]
    # The backend's settings.
    site: dict[str, Any] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    # The distinct plans at submit, and by task id the index of its own.
    plans: tuple[Plan, ...] = ()
    plan_of: dict[str, int] = field(default_factory=dict)
    # The site's, by card and for "cpu", for an hour.
    prices: dict[str, float] = field(default_factory=dict)
    max_cost: float | None = None
    # Of Python, and of the packages that the lanes name.
    versions: dict[str, str] = field(default_factory=dict)
    # By task id, the operations that `check` counted. Later estimates of time scale by them.
    flops: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TaskStatus:
    state: State = State.PENDING
    cause: Cause | None = None
    detail: str | None = None
    diagnosis: Diagnosis | None = None
    attempts: int = 0
    # By cause, since the run was last submitted.
    failures: dict[str, int] = field(default_factory=dict)
    # Of the task's time limit.
    seconds_used: float = 0
    plan: Plan | None = None
    started: float | None = None
    finished: float | None = None
    # The name of the task's cache entry.
    key: str | None = None
    # Relative to the state folder, which can therefore be moved.
    output: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # The settings of the lane's ladder in the last attempt that ran out of memory.
    too_large: dict[str, Any] = field(default_factory=dict)
    # Over all attempts. The cost is None without a price.
    seconds: float = 0
    cost: float | None = None
    # Peaks: of the largest process, and of a lane's arrays on one device.
    host_mib: int | None = None
    device_mib: int | None = None
