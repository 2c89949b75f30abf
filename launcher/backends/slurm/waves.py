"""Queuing the tasks that a submitter could not, because of a limit on submitted jobs or because it was killed.

Each job does this as it ends, so that no process has to stay on the login node. A wave has only tasks whose needs are
done, and so has no dependencies.
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ...base.files import look_again
from ...store.readiness import Readiness
from ...store.records import State, TaskStatus
from ...store.runs import Run
from . import queue
from .commands import SlurmError
from .records import Records, Request
from .submit import NoRoom, ids_of_batch, submit

# With Slurm's usual two minutes before a requeued job starts again, an hour.
MOST_VAIN_TRIES = 30


def read_states(run: Run, *, strict: bool = False) -> dict[str, State]:
    look_again(run.folder / "tasks")
    touched = run.touched_tasks()
    look_again(*map(run.task_folder, touched))
    stored = {task_id: run.status(task_id, strict=strict).state for task_id in touched & run.tasks.keys()}
    states = dict.fromkeys(run.tasks, State.PENDING) | stored
    # A task that was cancelled in the queue has had no worker to record that.
    return states | {
        task_id: State.CANCELLED for task_id in run.cancelled_tasks() if states.get(task_id) == State.PENDING
    }


def hopeful_tasks(run: Run, states: Mapping[str, State], without_job: Collection[str] = ()) -> set[str]:
    """The unfinished tasks that may yet run, since nothing that they need has failed."""
    hopeful: set[str] = set()
    readiness = _readiness(states, hopeful)
    for task in run.record.tasks:
        if states[task.id].is_active and task.id not in without_job and not readiness.skipped(task, TaskStatus()):
            hopeful.add(task.id)
    return hopeful


def _readiness(states: Mapping[str, State], hopeful: Collection[str]) -> Readiness:
    """An unfinished task that is not hopeful counts as skipped, which no worker may ever record."""
    return Readiness(
        lambda task_id: states[task_id] if task_id in hopeful or states[task_id].is_done else State.SKIPPED
    )


def queue_ready_tasks(
    run: Run, request: Request, states: Mapping[str, State], queued: Collection[str], locks: Sequence[int], size: int
) -> tuple[int, SlurmError | None]:
    """Returns how many tasks Slurm took, and why it took no more. `queued` has the tasks that are in the queue already.

    Slurm does not say how much room there is, so each refusal halves the `size` of an array.
    """
    records, accepted = Records(run), 0
    ids, per_step = records.job_ids(), Counter(run.tasks[task_id].step for task_id in queued)
    without_job = ids.keys() - queued
    readiness = _readiness(states, hopeful_tasks(run, states, without_job))
    for group in request.groups:
        step = run.tasks[group.task_ids[0]].step
        unqueued = (task_id for task_id in group.task_ids if task_id not in ids and states[task_id] == State.PENDING)
        ready = [task_id for task_id in unqueued if readiness.is_ready(run.tasks[task_id])]
        while not run.cancel_request.exists():
            if not (task_ids := ready[: max(0, min(size, request.max_parallel - per_step[step]))]):
                break
            try:
                array_id = submit(run, f"{request.number}.{os.urandom(4).hex()}", task_ids, group.parameters, locks)
            except SlurmError as error:
                if isinstance(error, NoRoom) and (size := len(task_ids) // 2):
                    continue
                return accepted, error
            ids |= ids_of_batch(array_id, task_ids)
            records.save_job_ids(ids)
            del ready[: len(task_ids)]
            accepted += len(task_ids)
            per_step[step] += len(task_ids)
    return accepted, None


def queue_next_wave(run: Run, request: Request, own_job: str, lock: int) -> bool:
    """For a job that is ending. Returns whether it has to come back and try again, since no other job will."""
    records = Records(run)
    ids, waves = records.job_ids(), records.waves()
    try:
        jobs, states = queue.read_queue(run), read_states(run)
        gone = {task_id for task_id, job_id in ids.items() if job_id not in jobs or not jobs[job_id].is_live}
        hopeful = hopeful_tasks(run, states, gone)
        queued = {task_id: ids[task_id] for task_id in hopeful if task_id in ids}
        _cancel_useless_jobs(jobs, {*queued.values(), own_job, waves.keeper})
        accepted, error = queue_ready_tasks(run, request, states, queued, [lock], max(1, 2 * waves.accepted))
    except SlurmError as failure:
        jobs, queued, accepted, error = {}, {}, 0, failure
    if run.cancel_request.exists():
        return False
    has_keeper = waves.keeper != own_job and waves.keeper in jobs and jobs[str(waves.keeper)].is_live
    is_stuck = error is not None and not (accepted or queued or has_keeper)
    tries = waves.vain_tries + 1 if is_stuck else 0
    stays = 0 < tries < MOST_VAIN_TRIES
    keeper = own_job if stays else waves.keeper if has_keeper else None
    refusal = str(error) if error else waves.refusal
    records.save_waves(replace(waves, accepted=accepted, refusal=refusal, keeper=keeper, vain_tries=tries))
    return stays


def _cancel_useless_jobs(jobs: Mapping[str, queue.Job], useful: Collection[str | None]) -> None:
    """Those that wait for a task that has failed, or that nobody recorded. They take up room."""
    useless = [job_id for job_id, job in jobs.items() if job.state == "PENDING" and job_id not in useful]
    queue.cancel_some(useless, "--state=PENDING")
