"""The records that the launcher and its agent exchange. Both are the same release, so these have no version."""

from contextlib import suppress
from dataclasses import field

from ...base.frozen import frozen, frozen_kw_only
from ...protocol import Progress
from ...store.records import TaskStatus
from ...store.runs import Run

# In the run's folder on both machines. It holds the id of the latest submission, which is new at each resume.
SUBMISSION_FILE = "ssh-submission"
# How many of a log's last bytes are compared, to tell one that has grown from one that was replaced.
LOG_OVERLAP_BYTES = 256


def latest_submission(run: Run) -> str | None:
    with suppress(FileNotFoundError):
        return (run.folder / SUBMISSION_FILE).read_text()
    return None


@frozen
class Site:
    """The backend that schedules on the far machine, with its settings and the site file's `cards`."""

    backend: str
    settings: dict[str, object]
    cards: object


@frozen_kw_only
class Entry:
    """A file, which has a blob, a symbolic link, which has a target, or else a folder."""

    # The hash of its contents, with an x behind it if it is a program.
    blob: str | None = None
    modified_ns: int = 0
    target: str | None = None


# By the path from the state folder.
type Manifest = dict[str, Entry]


@frozen_kw_only
class Report:
    """A run as it stands on the far machine."""

    is_active: bool
    # Of the tasks that were asked about, those that have changed since the last report.
    statuses: dict[str, TaskStatus] = field(default_factory=dict)
    progress: dict[str, Progress] = field(default_factory=dict)
    # Why the submission never started its tasks.
    failure: str | None = None
    # Why the statuses may be stale.
    problem: str | None = None
