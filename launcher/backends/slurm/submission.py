"""Queuing a run's tasks from the login node: the whole graph at once, or as much as Slurm has room for."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from ...base.files import try_lock
from ...store.notices import note_cancel
from ...store.runs import Run
from ..claims import held
from . import queue
from .arrays import Array, dependency
from .commands import SlurmError
from .records import Group, Records, Waves
from .submit import NoRoom, ids_of_batch, submit
from .waves import queue_ready_tasks, read_states

# submitit's parameters for an array, given the value of its --dependency.
type Parameters = Callable[[Array, str | None], dict[str, object]]


def batch_name(number: int, position: int) -> str:
    return f"{number}.{position}"


def queue_run(run: Run, arrays: Sequence[Array], parameters: Parameters, max_parallel: int, claim: int) -> None:
    """`claim` is the descriptor of the run's lock. It returns early if the run is cancelled meanwhile."""
    records = Records(run)
    try:
        groups = tuple(
            Group(task_ids=tuple(task.id for task in array.tasks), parameters=parameters(array, None))
            for array in arrays
        )
        records.folder.mkdir(exist_ok=True)
        # A lost job of an earlier submission may still hold the old file's lock.
        records.lock.unlink(missing_ok=True)
        lock = try_lock(records.lock, wait=True)
        assert lock is not None
        with held(lock):
            number, locks = records.begin(groups, max_parallel), [claim, lock.fileno()]
            try:
                _queue_graph(run, number, arrays, parameters, locks)
            except NoRoom as error:
                _queue_first_wave(run, error, locks)
    except BaseException:
        # Half a graph would cost money and give no result.
        note_cancel(run)
        with suppress(SlurmError):
            queue.cancel_jobs(run)
        raise
    if run.cancel_request.exists():
        queue.cancel_jobs(run)


def _queue_graph(run: Run, number: int, arrays: Sequence[Array], parameters: Parameters, locks: list[int]) -> None:
    array_of = {task.id: array for array in arrays for task in array.tasks}
    array_ids: dict[Array, str] = {}
    job_ids: dict[str, str] = {}
    for position, array in enumerate(arrays):
        if run.cancel_request.exists():
            return
        given, task_ids = parameters(array, dependency(array, array_of, array_ids)), [task.id for task in array.tasks]
        array_ids[array] = submit(run, batch_name(number, position), task_ids, given, locks)
        job_ids |= ids_of_batch(array_ids[array], task_ids)
        Records(run).save_job_ids(job_ids)


def _queue_first_wave(run: Run, refusal: NoRoom, locks: list[int]) -> None:
    records = Records(run)
    request, queued, states = records.request(), records.job_ids(), read_states(run)
    unfinished = [task_id for task_id in queued if states[task_id].is_active]
    accepted, error = queue_ready_tasks(run, request, states, unfinished, locks, request.max_parallel)
    if error and not isinstance(error, NoRoom):
        raise error
    if error and not (queued or accepted):
        raise SlurmError(
            f"Slurm has no room for even one job ({error}). Run `launch resume {run.id}` when other jobs have ended."
        )
    records.save_waves(Waves(accepted=accepted, refusal=str(refusal)))
    if left := sum(len(group.task_ids) for group in request.groups) - len(queued) - accepted:
        print(f"note: {left} of the tasks will be queued as other jobs end ({refusal}).", file=sys.stderr)
