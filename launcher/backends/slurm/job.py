"""What a Slurm job runs."""

import os
import re
import sys
from dataclasses import replace

from ...store.records import Cause, State
from ...store.runs import Run
from ...worker.allocation import Allocation
from ...worker.worker import Worker
from .commands import SlurmError, slurm


def work(home: str, run_id: str, task_id: str) -> None:
    """Exits with an error unless the task is done, so that Slurm does not start the jobs that depend on it."""
    run = Run.at(home, run_id)
    run.enter()
    resources = run.tasks[task_id].options.resources
    allocation = Allocation(is_remote=True)
    if resources.nodes > 1:
        each = (f"--ntasks={resources.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={resources.cpus or 1}")
        srun = ("srun", *each, "--kill-on-bad-exit=1", "--label", "--export=ALL")
        allocation = replace(allocation, on_each_node=srun, address=_own_address())
    status = Worker(run, task_id, allocation).work()
    if status.state == State.PENDING:
        try:
            _requeue(status.cause)
        except SlurmError as error:
            detail = f"{status.detail}, and Slurm would not requeue it: {error}"
            run.set_status(task_id, replace(status, state=State.FAILED, detail=detail))
    if not status.state.is_done:
        sys.exit(1)


def _own_address() -> str:
    node = os.environ["SLURMD_NODENAME"]
    address = re.search(r"NodeAddr=(\S+)", slurm("scontrol", "show", "node", node))
    return address[1] if address else node


def _requeue(cause: Cause | None) -> None:
    """Requeues the job unless it was cancelled, or is requeued already. SIGTERM alone does not say which."""
    variables = os.environ
    # The last job of an array has the array's own id, which would requeue every one.
    job = variables["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in variables:
        job = f"{variables['SLURM_ARRAY_JOB_ID']}_{variables['SLURM_ARRAY_TASK_ID']}"
    shown = dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job)))
    is_requeued = shown.get("Restarts", "0") != variables.get("SLURM_RESTART_COUNT", "0")
    is_preempted = shown.get("PreemptTime", "None") != "None"
    if not is_requeued and (shown.get("JobState") == "RUNNING" or is_preempted or cause == Cause.TIMEOUT):
        slurm("scontrol", "requeue", job)
