"""The files in a run's `slurm/` folder.

None of them is the only word on a job: a job finds its own task from its script, and `squeue` finds a run's jobs by
name. So one that is damaged is passed over, with a warning.
"""

import sys
from contextlib import suppress
from dataclasses import field
from functools import cache
from pathlib import Path

from ...base.errors import Damaged
from ...base.files import read_json, write_json
from ...base.frozen import frozen_kw_only
from ...store.records import Cause
from ...store.runs import Run


@frozen_kw_only
class Group:
    """Tasks that can share a job array."""

    task_ids: tuple[str, ...]
    # For `submit.script`, without dependencies.
    parameters: dict[str, object]


@frozen_kw_only
class Request:
    """All that one `run` or `resume` wants queued. It is written first, so that any job can queue the rest."""

    # It counts a run's submissions from 1. The first release wrote none.
    number: int = 0
    groups: tuple[Group, ...] = ()
    max_parallel: int = 1


@frozen_kw_only
class Waves:
    """What the last try to queue more jobs met."""

    accepted: int = 0
    refusal: str | None = None
    # The job that stays in the queue to try again, and how many tries in a row have queued nothing.
    keeper: str | None = None
    vain_tries: int = 0


@frozen_kw_only
class End:
    """That Slurm was seen to have no job left of this submission, so that it need not be asked again."""

    number: int
    # The tasks that recorded no result, each with the cause and the detail to report.
    causes: dict[str, Cause] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)


@cache
def _warn(error: str) -> None:
    print(f"warning: {error} The run is judged without it.", file=sys.stderr)


def _read[Record](kind: type[Record], path: Path, default: Record) -> Record:
    try:
        return read_json(kind, path)
    except FileNotFoundError:
        return default
    except Damaged as error:
        _warn(str(error))
        return default


class Records:
    def __init__(self, run: Run) -> None:
        self.folder = run.folder / "slurm"
        # Held by whoever is queuing jobs.
        self.lock = self.folder / "queue.lock"

    def job_ids(self) -> dict[str, str]:
        """By task id, the one job that may run the task."""
        return _read(dict[str, str], self.folder / "jobs.json", {})

    def save_job_ids(self, ids: dict[str, str]) -> None:
        write_json(self.folder / "jobs.json", ids)

    def number(self) -> int:
        """That of the latest submission. It is the name of an empty file, which cannot be half written."""
        names = (path.suffix[1:] for path in self.folder.glob("submission.*"))
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def is_latest(self, number: int) -> bool:
        return not (self.folder / f"submission.{number + 1}").exists()

    def begin(self, groups: tuple[Group, ...], max_parallel: int) -> int:
        """Starts a submission, and returns its number. From here on no job of an earlier one starts its task."""
        number = self.number() + 1
        self.save_job_ids({})
        (self.folder / "waves.json").unlink(missing_ok=True)
        (self.folder / f"submission.{number}").touch()
        write_json(self.folder / "request.json", Request(number=number, groups=groups, max_parallel=max_parallel))
        return number

    def request(self) -> Request:
        return _read(Request, self.folder / "request.json", Request())

    def script(self, batch: str) -> Path:
        """A batch is what one call of sbatch queues. Its name starts with its submission's number and a dot."""
        return self.folder / f"{batch}_submission.sh"

    def tasks_file(self, batch: str) -> Path:
        return self.folder / f"{batch}_tasks.json"

    def waves(self) -> Waves:
        return _read(Waves, self.folder / "waves.json", Waves())

    def save_waves(self, waves: Waves) -> None:
        write_json(self.folder / "waves.json", waves)

    def end(self) -> End | None:
        end = _read(End, self.folder / "ended.json", End(number=-1))
        return end if end.number == self.number() and end.causes.keys() == end.details.keys() else None

    def save_end(self, end: End) -> None:
        """A reader may have no right to write here, or no space."""
        with suppress(OSError):
            write_json(self.folder / "ended.json", end)
