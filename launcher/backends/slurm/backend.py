"""A Slurm cluster that shares this machine's files. The whole graph is queued at once, so no submitter need stay."""

import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

from ...base.errors import Refusal
from ...base.files import write_json
from ...base.install import install_line
from ...hardware.target import ANY_CARD, Target
from ...spec.schema import Resources, Task
from ...store.home import Home
from ...store.notices import note_cancel
from ...store.runs import Run
from ..backend import Activity, Backend
from ..claims import claim, is_claimed, still_running
from ..polling import Backoff, ThrottledPoll
from . import cluster, queue
from .arrays import Array, dependency, longest_seconds, make_arrays, parameters
from .commands import SlurmError, slurm, submit_environment
from .settings import Settings


class SlurmBackend(Backend):
    settings_type = Settings
    is_remote = True

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._placements: dict[Resources, cluster.Placement] = {}
        self._throttled = ThrottledPoll(Backoff(shortest=1, longest=30, share=0.1))
        self._has_cancelled = False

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
                    f"a task may take {resources.time}, and a job in {placement.partition} {longest:.0f}s. "
                    "It continues in further jobs for as long as it saves its work."
                ]
        return []

    def requests(self, tasks: Sequence[Task]) -> dict[str, str]:
        if find_spec("submitit") is None:
            return {}
        from .submit import script  # submitit is an extra, and takes 60 ms to import.

        largest = len(tasks) if isinstance(self._nodes, SlurmError) else cluster.largest_array()
        arrays, folder = make_arrays(tasks, largest, self.settings.max_parallel), Home.find().runs / "RUN"
        array_of = {task.id: array for array in arrays for task in array.tasks}
        ids, scripts = {array: f"JOB_OF_{array.name}" for array in arrays}, {}
        for array in arrays:
            placement, after = self._place_or_assume(array.resources), dependency(array, array_of, ids)
            given = parameters(array, placement, self.settings, folder, after)
            scripts[array] = script(folder / "slurm", given, len(array.tasks))
        return {task_id: scripts[array] for task_id, array in array_of.items()}

    def _place_or_assume(self, resources: Resources) -> cluster.Placement:
        """`plan` shows a script also where the cluster cannot be asked, or lacks the card."""
        with suppress(Refusal):
            return self._place(resources)
        gpu = resources.gpu
        gres = f"gpu:{gpu.card}:{gpu.count}".replace(f":{ANY_CARD}:", ":") if gpu.count else None
        return cluster.Placement(partition=",".join(self.settings.partitions) or None, gres=gres, target=Target())

    @contextmanager
    def submitting(self, run: Run) -> Iterator[None]:
        with claim(run):
            if queue.job_ids(run):
                unfinished = [task_id for task_id in run.tasks if run.status(task_id).state.is_active]
                if queue.activity(run, queue.read_queue(run), unfinished).is_active:
                    raise still_running(run)
                queue.cancel_jobs(run)
            run.cancel_request.unlink(missing_ok=True)
            yield
            if not (pending := [task for task in run.record.tasks if not run.status(task.id).state.is_done]):
                return
            (run.folder / "slurm").mkdir(exist_ok=True)
            try:
                self._submit(run, make_arrays(pending, cluster.largest_array(), self.settings.max_parallel))
            except BaseException:
                # Half a graph would cost money and give no result.
                note_cancel(run)
                with suppress(SlurmError):
                    queue.cancel_jobs(run)
                raise

    def _submit(self, run: Run, arrays: Sequence[Array]) -> None:
        array_of = {task.id: array for array in arrays for task in array.tasks}
        array_ids: dict[Array, str] = {}
        job_ids: dict[str, str] = {}
        folder = run.folder / "slurm"
        for array in arrays:
            after, task_ids = dependency(array, array_of, array_ids), [task.id for task in array.tasks]
            given = parameters(array, self._place(array.resources), self.settings, run.folder, after)
            names = {"folder": str(folder), "home": str(run.home.path), "run_id": run.id, "task_ids": task_ids}
            write_json(folder / "request.json", {"parameters": given, **names})
            command = (sys.executable, "-P", "-m", f"{__package__}.submit", str(folder / "request.json"))
            ids = json.loads(slurm(*command, name=f"sbatch for {array.name}").splitlines()[-1])
            array_ids[array] = ids[0].partition("_")[0]
            job_ids |= dict(zip(task_ids, ids, strict=True))
            queue.save_job_ids(run, job_ids)

    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        """Statuses come from files. The queue is needed only for jobs that vanish, so it is asked ever less often."""
        return self._throttled(lambda: self._poll(run, unfinished), is_urgent=not unfinished or self._has_cancelled)

    def _poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        if is_claimed(run):
            return Activity(is_active=True)
        try:
            activity = queue.activity(run, queue.read_queue(run) if queue.job_ids(run) else {}, unfinished)
        except SlurmError as error:
            activity = Activity(is_active=bool(unfinished), problem=str(error))
        # A resume may have started since the lock was looked at.
        return replace(activity, is_active=True, ended={}) if is_claimed(run) else activity

    def cancel(self, run: Run) -> None:
        note_cancel(run)
        if not self._has_cancelled and not is_claimed(run):
            queue.cancel_jobs(run)
            self._has_cancelled = True
