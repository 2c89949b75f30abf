"""A run's jobs as squeue shows them. Accounting is never needed."""

import os
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import batched

from ...base.frozen import frozen
from ...store.records import Cause
from ...store.runs import Run
from ..backend import Activity
from .arrays import job_name
from .commands import slurm
from .records import Records, Waves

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
# How long a status that a node has written may take to show here. NFS trusts what it knows of a folder for up to 60.
_SETTLE_SECONDS = 90
_IDS_PER_CALL = 500


@frozen
class Job:
    state: str
    reason: str
    end_time: str = ""

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED and self.reason != "DependencyNeverSatisfied"

    @property
    def may_run(self) -> bool:
        """Whether it is running or still to start. One that is COMPLETING is being stopped, or cleaned up after."""
        return self.is_live and self.state != "COMPLETING"

    @property
    def has_just_succeeded(self) -> bool:
        """A job exits with 0 only after it has recorded its task's success, so that status is on its way."""
        with suppress(ValueError):
            age = time.time() - datetime.fromisoformat(self.end_time).timestamp()
            return self.state == "COMPLETED" and abs(age) < _SETTLE_SECONDS
        return False


def read_queue(run: Run) -> dict[str, Job]:
    """The run's jobs by their ids. Slurm forgets a job some minutes after its end."""
    selection = (f"--name={job_name(run.id)}", f"--user={run.folder.stat().st_uid}", "--all", "--states=all")
    lines = slurm("squeue", "--noheader", "--array", *selection, "--format=%i|%T|%r|%e").split("\n")
    return {row[0]: Job(*row[1:]) for line in lines if len(row := line.split("|")) == 4}


def cancel_jobs(run: Run) -> None:
    slurm("scancel", f"--name={job_name(run.id)}", f"--user={os.getuid()}")


def cancel_some(job_ids: Iterable[str], *options: str) -> None:
    for some in batched(job_ids, _IDS_PER_CALL):
        slurm("scancel", "--quiet", *options, *some)


def activity(run: Run, ids: Mapping[str, str], queue: Mapping[str, Job], unfinished: Collection[str]) -> Activity:
    """Read `ids` before the queue. A job that was submitted between the two would otherwise seem to have left it."""
    # A job that is only COMPLETING, after its task has recorded its end, does not count: clean-up can take any time.
    open_jobs = {ids.get(task_id) for task_id in unfinished}
    is_active = any(
        job.may_run or (job_id in open_jobs and (job.is_live or job.has_just_succeeded))
        for job_id, job in queue.items()
    )
    # The exception is the job that has requeued itself to queue the rest. It is COMPLETING on its way to PENDING.
    waves = Records(run).waves() if None in open_jobs else Waves()
    is_active |= waves.keeper in queue and queue[str(waves.keeper)].is_live
    # Its submitter was killed before it could record it, or the record has yet to show here. It may have any task.
    known = set(ids.values())
    has_unknown_job = any(job.may_run and job_id not in known for job_id, job in queue.items())
    refusal = waves.refusal
    ended, waiting = {}, {}
    for task_id in unfinished:
        job_id = ids.get(task_id)
        job = queue.get(job_id or "")
        if job_id is None and is_active:
            if not has_unknown_job:
                waiting[task_id] = "it will be queued as other jobs end" + (f" ({refusal})" if refusal else "")
        elif job_id is None:
            why = f"it was never queued ({refusal})" if refusal else "no job for it is in the queue"
            ended[task_id] = Cause.LOST, why
        elif job is not None and job.is_live:
            if job.state == "PENDING":
                waiting[task_id] = f"job {job_id} is queued ({job.reason})"
        elif not (has_unknown_job or (job and job.has_just_succeeded)):
            how = f"ended as {job.state}" if job else "left the queue"
            detail = f"its job {job_id} {how} with no result (see {run.folder}/slurm/{job_id}_0_log.out)"
            ended[task_id] = _ENDED.get(job.state if job else "", Cause.LOST), detail
    return Activity(is_active=is_active, ended=ended, waiting=waiting)
