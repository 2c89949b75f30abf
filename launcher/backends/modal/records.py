"""What the submitter and the coordinator leave for each other in a run's folder."""

from dataclasses import dataclass, field
from pathlib import Path

from ...base.frozen import frozen_kw_only
from ...protocol import Progress
from ...store.records import TaskStatus
from ...store.runs import Run

SUBMISSION = "modal-submission.json"
SUMMARY = "modal-summary.json"
# The variable that tells a coordinator which submission started it.
SUBMISSION_ID = "LAUNCH_SUBMISSION"


def presence_file(run: Run, task_id: str) -> Path:
    """Holds a call's ticket from before its worker starts until its container's last commit."""
    return run.task_folder(task_id) / "container"


@frozen_kw_only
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
    # The coordinator's first call. The submitter uploads it last, and nothing starts until it has.
    call: str | None = None


@dataclass(kw_only=True)
class Summary:
    """The coordinator's memory, and the one file that a status query reads."""

    submission: str
    # By task id, the id of its Modal call, for as long as that may still be running.
    calls: dict[str, str] = field(default_factory=dict)
    # By task id, a value that only that call was given. A call that Modal started and we never heard of has none here.
    tickets: dict[str, str] = field(default_factory=dict)
    losses: dict[str, int] = field(default_factory=dict)
    statuses: dict[str, TaskStatus] = field(default_factory=dict)
    progress: dict[str, Progress] = field(default_factory=dict)
    log_bytes: dict[str, int] = field(default_factory=dict)
    # By task id, where each of the latest pieces of its log starts.
    log_pieces: dict[str, tuple[int, ...]] = field(default_factory=dict)
