"""A Slurm cluster that shares this machine's files. The whole graph is queued at once, so no submitter need stay."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

from ...base.errors import BadValue, Damaged, Refusal
from ...base.files import look_again
from ...base.install import install_line
from ...hardware.target import ANY_CARD, Target
from ...spec.schema import Resources, Task
from ...store.home import Home
from ...store.notices import note_cancel, note_task_cancels
from ...store.records import State
from ...store.runs import Run
from ...worker.lease import revoke
from ..backend import Activity, Backend, Terminal
from ..claims import claim, held, is_claimed, is_locked, still_running
from ..polling import Backoff, ThrottledPoll
from . import cluster, queue
from .arrays import Array, dependency, longest_seconds, make_arrays, parameters
from .commands import SlurmError, submit_environment
from .interactive import srun_terminal
from .records import End, Records
from .settings import Settings
from .submission import batch_name, queue_run
from .submit import script
from .waves import hopeful_tasks, read_states


class SlurmBackend(Backend):
    settings_type = Settings
    is_remote = True

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._placements: dict[Resources, cluster.Placement] = {}
        self._throttled = ThrottledPoll(Backoff(shortest=1, longest=30, share=0.1))
        self._has_cancelled = self._has_asked = False
        # Whether there may be jobs that no scancel has reached.
        self._may_have_jobs = True

    @classmethod
    def for_site(cls, name: str, settings: Settings) -> Backend:
        """With a `host`, this backend runs on that login node, behind the SSH backend."""
        if settings.host is None:
            for key in (key for key in ("ssh_config", "folder", "python") if getattr(settings, key) is not None):
                raise BadValue((key,), "this is for a login node that is reached by SSH. Add `host`, or remove it.")
            return cls(name, settings)
        from ..ssh import SshBackend  # A run from the login node starts sooner without it.

        return SshBackend(name, settings)

    @cached_property
    def _nodes(self) -> list[cluster.Node] | SlurmError:
        try:
            return cluster.read_nodes()
        except SlurmError as error:
            return error

    def _place(self, resources: Resources) -> cluster.Placement:
        if isinstance(self._nodes, SlurmError):
            raise self._nodes
        if resources not in self._placements:
            self._placements[resources] = cluster.place(resources, self._nodes, self.settings)
        return self._placements[resources]

    def inherited(self) -> Mapping[str, str]:
        return submit_environment()

    def offered_cards(self) -> list[str]:
        if isinstance(self._nodes, SlurmError):
            raise self._nodes
        return cluster.offered_cards(self._nodes, self.settings)

    def target(self, resources: Resources) -> Target:
        if find_spec("submitit") is None:
            raise Refusal(f"Slurm needs submitit. Run `{install_line('slurm')}`.")
        return self._place(resources).target

    def notes(self, resources: Resources) -> list[str]:
        with suppress(Refusal):
            placement = self._place(resources)
            if resources.time and resources.time.seconds > (longest := longest_seconds(placement, self.settings)):
                return [
                    *placement.notes,
                    f"a task may take {resources.time}, and a job in {placement.partition} {longest:.0f}s. "
                    "It continues in further jobs for as long as it saves its work.",
                ]
            return placement.notes
        return []

    def requests(self, tasks: Sequence[Task]) -> dict[str, str]:
        if find_spec("submitit") is None:
            return {}
        largest = len(tasks) if isinstance(self._nodes, SlurmError) else cluster.largest_array()
        arrays, folder = make_arrays(tasks, largest, self.settings.max_parallel), Home.find().runs / "RUN"
        array_of = {task.id: array for array in arrays for task in array.tasks}
        ids, scripts = {array: f"JOB_OF_{array.name}" for array in arrays}, {}
        for position, array in enumerate(arrays):
            placement, after = self._place_or_assume(array.resources), dependency(array, array_of, ids)
            given = parameters(array, placement, self.settings, folder, after)
            scripts[array] = script(folder, batch_name(1, position), given, len(array.tasks))
        return {task_id: scripts[array] for task_id, array in array_of.items()}

    def _place_or_assume(self, resources: Resources) -> cluster.Placement:
        """`plan` shows a script also where the cluster cannot be asked, or lacks the card."""
        with suppress(Refusal):
            return self._place(resources)
        gpu = resources.gpu
        gres = f"gpu:{gpu.card}:{gpu.count}".replace(f":{ANY_CARD}:", ":") if gpu.count else None
        # How many shards make the share is known only to the cluster.
        gres = "shard:N" if gpu.share < 1 else gres
        return cluster.Placement(partition=",".join(self.settings.partitions) or None, gres=gres, target=Target())

    @contextmanager
    def submitting(self, run: Run) -> Iterator[None]:
        with held(claim(run)) as lock:
            if is_resumed := Records(run).folder.is_dir():
                self._require_ended(run)
            yield
            if not (pending := [task for task in run.record.tasks if not run.status(task.id).state.is_done]):
                return
            if is_resumed:
                queue.cancel_jobs(run)

            def parameters_of(array: Array, after: str | None) -> dict[str, object]:
                return parameters(array, self._place(array.resources), self.settings, run.folder, after)

            arrays = make_arrays(pending, cluster.largest_array(), self.settings.max_parallel)
            queue_run(run, arrays, parameters_of, self.settings.max_parallel, lock.fileno())

    def _require_ended(self, run: Run) -> None:
        """Also makes sure that no worker of the last submission, on a node that was given up, writes any more."""
        records = Records(run)
        unfinished = [task_id for task_id, state in read_states(run).items() if state.is_active]
        if records.end() is None:
            if _statuses_show_end(run):
                records.save_end(End(number=records.number()))
            elif self._ask(run, records.number(), unfinished).is_active:
                raise still_running(run)
        for task_id in run.touched_tasks():
            revoke(run.task_folder(task_id))

    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        """Statuses come from files. The queue is needed only for jobs that vanish, so it is asked ever less often."""
        return self._throttled(lambda: self._poll(run, unfinished), is_urgent=not unfinished or self._has_cancelled)

    def _poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        records = Records(run)
        look_again(run.folder, records.folder)
        # In this order, since a submission has its number before it has its jobs.
        number = records.number()
        if is_claimed(run):
            return Activity(is_active=True)
        try:
            activity = self._known_end(run, unfinished) or self._ask(run, number, unfinished)
        except SlurmError as error:
            activity = Activity(is_active=not _statuses_show_end(run), problem=str(error))
        # A resume may have started since the lock was looked at.
        if is_claimed(run) or not records.is_latest(number):
            return replace(activity, is_active=True, ended={})
        look_again(run.folder / "tasks", *map(run.task_folder, activity.ended))
        return activity

    def _known_end(self, run: Run, unfinished: Collection[str]) -> Activity | None:
        """The end of a run as its files show it. Whoever has seen its jobs in the queue waits for them to leave."""
        records = Records(run)
        if not records.folder.is_dir():
            return queue.activity(run, {}, {}, unfinished)
        if end := records.end():
            never_queued = queue.activity(run, {}, {}, unfinished).ended
            ended = {task_id: (cause, end.details[task_id]) for task_id, cause in end.causes.items()}
            return Activity(is_active=False, ended={**never_queued, **ended})
        return Activity(is_active=False) if not self._has_asked and _statuses_show_end(run) else None

    def _ask(self, run: Run, number: int, unfinished: Collection[str]) -> Activity:
        """Asks Slurm about the submission with this number, and records it if that has ended."""
        self._has_asked, records = True, Records(run)
        ids = records.job_ids()
        jobs = queue.read_queue(run)
        self._may_have_jobs = any(job.may_run for job in jobs.values())
        if (activity := queue.activity(run, ids, jobs, unfinished)).is_active:
            return activity
        # A job that is being stopped may be in the middle of queuing others.
        if (any(job.is_live for job in jobs.values()) and is_locked(records.lock)) or records.job_ids() != ids:
            return Activity(is_active=True)
        causes = {task_id: cause for task_id, (cause, _) in activity.ended.items()}
        details = {task_id: detail for task_id, (_, detail) in activity.ended.items()}
        records.save_end(End(number=number, causes=causes, details=details))
        return activity

    def cancel(self, run: Run) -> None:
        """A submission under way stops by itself at the request. A job that still gets in is seen by the next poll."""
        note_cancel(run)
        self._has_cancelled = True
        if self._may_have_jobs:
            queue.cancel_jobs(run)
            self._may_have_jobs = False

    def open_terminal(self, terminal: Terminal) -> int:
        command = srun_terminal(terminal, self._place(terminal.resources), self.settings)
        os.execvpe(command[0], command, submit_environment())

    def cancel_tasks(self, run: Run, task_ids: Collection[str]) -> None:
        """A job that is queued after this ends as soon as it starts, since its worker finds the request."""
        note_task_cancels(run, task_ids)
        self._has_cancelled, ids = True, Records(run).job_ids()
        queue.cancel_some(ids[task_id] for task_id in task_ids if task_id in ids)


def _statuses_show_end(run: Run) -> bool:
    """Whether every task has recorded its end, or needs one that has failed."""
    try:
        states = read_states(run, strict=True)
    except Damaged:
        return False
    return State.RUNNING not in states.values() and not hopeful_tasks(run, states)
