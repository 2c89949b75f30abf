"""A run's jobs as squeue shows them. Accounting is never needed."""

import os
from collections.abc import Collection
from dataclasses import dataclass

from ...base.files import read_json, write_json
from ...store.records import Cause
from ...store.runs import Run
from ..backend import Activity
from .arrays import job_name
from .commands import slurm

# Any other state can still lead to the task running.
_ENDED = {
    "BOOT_FAIL": Cause.LOST,
    "CANCELLED": Cause.LOST,
    "COMPLETED": Cause.LOST,
    "DEADLINE": Cause.TIMEOUT,
    "FAILED": Cause.LOST,
    "NODE_FAIL": Cause.LOST,
    "OUT_OF_MEMORY": Cause.OOM,
    "PREEMPTED": Cause.PREEMPTED,
    "TIMEOUT": Cause.TIMEOUT,
}


@dataclass(frozen=True)
class Job:
    state: str
    reason: str

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED and self.reason != "DependencyNeverSatisfied"


def job_ids(run: Run) -> dict[str, str]:
    """Slurm's id for each task that has been submitted, by task id."""
    path = run.folder / "slurm/jobs.json"
    return read_json(dict[str, str], path) if path.exists() else {}


def save_job_ids(run: Run, ids: dict[str, str]) -> None:
    write_json(run.folder / "slurm/jobs.json", ids)


def read_queue(run: Run) -> dict[str, Job]:
    """The run's jobs by their ids. Slurm forgets a job some minutes after its end."""
    selection = (f"--name={job_name(run.id)}", f"--user={run.folder.stat().st_uid}", "--all", "--states=all")
    rows = (
        line.split("|")
        for line in slurm("squeue", "--noheader", "--array", *selection, "--format=%i|%T|%r").split("\n")
    )
    return {row[0]: Job(row[1], row[2]) for row in rows if len(row) == 3}


def cancel_jobs(run: Run) -> None:
    slurm("scancel", f"--name={job_name(run.id)}", f"--user={os.getuid()}")


def activity(run: Run, queue: dict[str, Job], unfinished: Collection[str]) -> Activity:
    ids, ended, waiting = job_ids(run), {}, {}
    for task_id in unfinished:
        job_id = ids.get(task_id)
        job = queue.get(job_id or "")
        if job_id is None:
            ended[task_id] = Cause.LOST, "it was never submitted"
        elif job is None or not job.is_live:
            how = f"ended as {job.state}" if job else "left the queue"
            detail = f"its job {job_id} {how} with no result (see {run.folder}/slurm/{job_id}_0_log.out)"
            ended[task_id] = _ENDED.get(job.state if job else "", Cause.LOST), detail
        elif job.state == "PENDING":
            waiting[task_id] = f"job {job_id} is queued ({job.reason})"
    # A job that is only COMPLETING, after its task has recorded its end, does not count: clean-up can take any time.
    open_jobs = {ids.get(task_id) for task_id in unfinished}
    is_active = any(job.is_live and (job.state != "COMPLETING" or job_id in open_jobs) for job_id, job in queue.items())
    return Activity(is_active=is_active, ended=ended, waiting=waiting)
