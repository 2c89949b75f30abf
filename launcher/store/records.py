"""What is stored about a run. A field added later needs a default, so that older records still open."""

import time
from dataclasses import field, replace
from enum import StrEnum
from typing import Self

from ..base.frozen import frozen_kw_only
from ..base.typed import Plain
from ..rules.failures import Diagnosis
from ..rules.plan import Plan
from ..spec.schema import Task

# Format 2 added fields, so a record of format 1 reads as one with their defaults.
FORMAT = 2


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    CACHED = "cached"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    # Its machine cannot be reached. This is only ever shown, and never stored.
    UNKNOWN = "unknown"

    @property
    def is_done(self) -> bool:
        return self in (State.SUCCEEDED, State.CACHED)

    @property
    def is_active(self) -> bool:
        return self in (State.PENDING, State.RUNNING, State.UNKNOWN)


class Cause(StrEnum):
    FAILED = "failed"
    OOM = "oom"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    LOST = "lost"


@frozen_kw_only
class Snapshot:
    """Where the copies of a remote run's code and inputs are, relative to the state folder."""

    directory: str
    # The folder that was copied.
    root: str
    # By a path that a task names, where the job finds it.
    moved: dict[str, str]
    # Copies of the project's folders that are on Python's path.
    python_path: tuple[str, ...]
    # The jobs run on a machine that has only these copies, and not the originals.
    is_sent: bool = False


@frozen_kw_only
class Submitted:
    """How a run was asked for, at first or by a resume. No secret's value is in it."""

    time: float = 0
    # Empty for a run from Python.
    command_line: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    # The git commit that was checked out, and the name of the file in the run's folder with what was not committed.
    commit: str | None = None
    diff: str | None = None
    # For a resume: whether it was told to go on with today's code, the files that had changed, and each changed option.
    takes_code: bool = False
    changed_files: tuple[str, ...] = ()
    changed_options: tuple[str, ...] = ()
    # The ids of the lanes' tasks that may go on from their checkpoints although these changes give them other keys.
    continued: tuple[str, ...] = ()


@frozen_kw_only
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
    site: dict[str, object] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    # The distinct plans at submission, and by task id the index of the task's plan among them.
    plans: tuple[Plan, ...] = ()
    plan_of: dict[str, int] = field(default_factory=dict)
    # The site's prices for an hour, by card and for "cpu".
    prices: dict[str, float] = field(default_factory=dict)
    max_cost: float | None = None
    # The versions of Python, and of the packages that the lanes name.
    versions: dict[str, str] = field(default_factory=dict)
    # By task id, the operations that `check` counted. Later estimates of time scale by them.
    flops: dict[str, float] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    submitted: Submitted = field(default_factory=Submitted)
    # The values that the command line gave to single keys, which tell this run's tasks from those of other runs.
    fixed: dict[str, Plain] = field(default_factory=dict)
    # The resumes that changed the code or an option.
    resumes: tuple[Submitted, ...] = ()


@frozen_kw_only
class Pick:
    """The winner of a `${best:...}`, with the value of its metric. For a mean, `point` lacks the averaged keys."""

    task: str
    point: dict[str, Plain]
    value: float


@frozen_kw_only
class TaskStatus:
    state: State = State.PENDING
    cause: Cause | None = None
    detail: str | None = None
    diagnosis: Diagnosis | None = None
    attempts: int = 0
    # The number of failures by cause, since the run was last submitted.
    failures: dict[str, int] = field(default_factory=dict)
    # The part of `resources.time` that preempted and lost attempts have used.
    seconds_used: float = 0
    plan: Plan | None = None
    started: float | None = None
    finished: float | None = None
    # The name of the task's cache entry.
    key: str | None = None
    # That of the output's seal. An output of format 1 has none.
    version: str | None = None
    # For a task that is not in the cache, the key that it would have had, if one that lists it in `needs` has a key.
    recipe: str | None = None
    # Relative to the state folder, which can therefore be moved.
    output: str | None = None
    metrics: dict[str, object] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # The lane's memory settings, such as its batch size, in the last attempt that ran out of memory.
    too_large: dict[str, object] = field(default_factory=dict)
    # Over all attempts. The cost is None without a price.
    seconds: float = 0
    cost: float | None = None
    # Peak memory: on the host that of the largest process, and on one device that of a lane's arrays.
    host_mib: int | None = None
    device_mib: int | None = None
    # A lane's seconds by phase, over all attempts. Unlike `seconds` they include making the key and publishing.
    phases: dict[str, float] = field(default_factory=dict)
    # From 0 to 1, the share of the last attempt's time in which its cards ran a kernel.
    gpu_busy: float | None = None
    # By the text of each `${best:...}` that the task read.
    picks: dict[str, Pick] = field(default_factory=dict)

    def lost(self, detail: str) -> Self:
        """As a failure whose worker ended without recording a result."""
        return replace(self, state=State.FAILED, cause=Cause.LOST, detail=detail, finished=time.time())
