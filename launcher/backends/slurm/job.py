"""What a Slurm job runs: `job RUN_FOLDER BATCH`."""

import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from ...base.errors import LaunchError
from ...base.files import look_again, read_json, try_lock
from ...store.records import Cause, State, TaskStatus
from ...store.runs import Run
from ...worker.allocation import Allocation
from ...worker.lease import Lease, LeasedRun, Superseded
from ...worker.worker import Worker
from ..claims import held
from .commands import SlurmError, slurm
from .options import srun_command
from .records import Records
from .submit import ids_of_batch
from .waves import queue_next_wave

_SECONDS_BETWEEN_LOOKS = 0.1
# The holder of the lock may be on a node that hangs, and a job that waits holds its cards.
_LONGEST_WAIT_SECONDS = 300


def main(folder: Path, batch: str) -> bool:
    """Returns whether the task is done, which is what the jobs that depend on this one go by."""
    run, number = Run.at(str(folder.parent.parent), folder.name), int(batch.partition(".")[0])
    records = Records(run)
    look_again(run.folder, records.folder, run.folder / "tasks")
    task_ids = read_json(list[str], records.tasks_file(batch))
    task_id = task_ids[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]
    _claim_task(records, number, task_id, task_ids)
    lease = Lease(run.task_folder(task_id), (number, int(os.environ.get("SLURM_RESTART_COUNT", 0))))
    if not records.is_latest(number):
        raise Superseded
    # If the worker fails unexpectedly, its processes may live on, and so the lease is not released.
    status = _work(LeasedRun(run.home, run.id, lease), task_id)
    lease.check()
    lease.release()
    if status.state != State.PENDING:
        _pass_on(run, number)
    return status.state.is_done


def work(home: str, run_id: str, task_id: str) -> None:
    """What a job that the first release queued calls. Exits with an error unless the task is done."""
    if not _work(Run.at(home, run_id), task_id).state.is_done:
        sys.exit(1)


def _own_job() -> str:
    """The last job of an array has the array's own id, which as an argument would mean every one."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _claim_task(records: Records, number: int, task_id: str, task_ids: list[str]) -> None:
    """Raises `Superseded` if the task is another job's. It records a batch whose submitter did not live to."""
    while records.is_latest(number) and (ids := records.job_ids()).get(task_id) != _own_job():
        if (lock := try_lock(records.lock)) is None:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            continue
        with lock:
            look_again(records.folder)
            ids = ids_of_batch(_own_job().partition("_")[0], task_ids) | records.job_ids()
            if ids[task_id] != _own_job() or not records.is_latest(number):
                raise Superseded
            records.save_job_ids(ids)
    if not records.is_latest(number):
        raise Superseded


def _work(run: Run, task_id: str) -> TaskStatus:
    run.enter()
    look_again(*map(run.task_folder, (task_id, *run.tasks[task_id].needs)), run.home.cache)
    resources = run.tasks[task_id].options.resources
    allocation = Allocation(is_remote=True)
    if resources.nodes > 1:
        allocation = replace(allocation, on_each_node=srun_command(resources.nodes), address=_own_address())
    status = Worker(run, task_id, allocation).work()
    if status.state == State.PENDING:
        try:
            _requeue(status.cause)
        except SlurmError as error:
            status = replace(
                status, state=State.FAILED, detail=f"{status.detail}, and Slurm would not requeue it: {error}"
            )
            run.set_status(task_id, status)
    return status


def _pass_on(run: Run, number: int) -> None:
    """Queues what is not queued yet. A failure here must not make a task that has succeeded look failed."""
    records = Records(run)
    try:
        request, ids = records.request(), records.job_ids()
        if all(task_id in ids for group in request.groups for task_id in group.task_ids):
            return
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while (lock := try_lock(records.lock)) is None:
            if run.cancel_request.exists():
                return
            if time.monotonic() >= deadline:
                raise LaunchError(f"{records.lock} stayed locked for {_LONGEST_WAIT_SECONDS} seconds")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        with held(lock):
            look_again(run.folder, records.folder)
            if not records.is_latest(number) or run.cancel_request.exists():
                return
            stays = queue_next_wave(run, request, _own_job(), lock.fileno())
        if stays:
            _requeue(None)
    except (LaunchError, OSError) as error:
        print(f"error: the run's other tasks could not be queued: {error}", file=sys.stderr)


def _own_address() -> str:
    node = os.environ["SLURMD_NODENAME"]
    address = re.search(r"NodeAddr=(\S+)", slurm("scontrol", "show", "node", node))
    return address[1] if address else node


def _requeue(cause: Cause | None) -> None:
    """Requeues the job unless it was cancelled, or is requeued already. SIGTERM alone does not say which."""
    shown = dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", _own_job())))
    is_requeued = shown.get("Restarts", "0") != os.environ.get("SLURM_RESTART_COUNT", "0")
    is_preempted = shown.get("PreemptTime", "None") != "None"
    if not is_requeued and (shown.get("JobState") == "RUNNING" or is_preempted or cause == Cause.TIMEOUT):
        slurm("scontrol", "requeue", _own_job())


if __name__ == "__main__":
    try:
        sys.exit(0 if main(Path(sys.argv[1]), sys.argv[2]) else 1)
    except (LaunchError, OSError) as error:
        sys.exit(f"error: {error}")
