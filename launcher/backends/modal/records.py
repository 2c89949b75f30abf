"""What the submitter and the coordinator leave for each other in a run's folder."""

from dataclasses import dataclass, field

from ...protocol import Progress
from ...store.records import TaskStatus

SUBMISSION = "modal-submission.json"
SUMMARY = "modal-summary.json"


@dataclass(frozen=True, kw_only=True)
class Submission:
    # Each resume makes a new submission, with a new id.
    id: str
    # By task id, the index of the Modal function that has its resources.
    function_of: dict[str, int]
    # By that index, the seconds after which a worker stops its child.
    stop_after: tuple[float, ...]
    # By path in the run's folder, the target of each symbolic link, which an upload cannot make.
    links: dict[str, str]
    max_parallel: int
    # How long one call of the coordinator runs before it hands over to the next.
    seconds: float
    # The coordinator's first call. It is known only on the submitter's side.
    call: str | None = None


@dataclass(kw_only=True)
class Summary:
    """The coordinator's memory, and the one file that a status query reads."""

    submission: str
    # By task id, the id of its Modal call, for as long as that may still be running.
    calls: dict[str, str] = field(default_factory=dict)
    losses: dict[str, int] = field(default_factory=dict)
    statuses: dict[str, TaskStatus] = field(default_factory=dict)
    progress: dict[str, Progress] = field(default_factory=dict)
    log_bytes: dict[str, int] = field(default_factory=dict)
