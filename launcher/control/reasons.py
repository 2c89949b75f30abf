"""Why each cached step of a planned job will run again."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from ..base.errors import LaunchError
from ..store.home import Home
from ..store.key_changes import describe_changes, load_parts
from ..store.keys import CacheKey
from ..store.runs import Run, run_ids
from ..store.seals import Seal
from .planning import PlannedJob, PlannedTask

_RUNS_SEARCHED = 50


def reasons_to_run(job: PlannedJob) -> dict[str, str]:
    """By the id of each task that could be a cache hit and is not. Empty where the cache is on another machine."""
    if not job.backend.shares_files:
        return {}
    history, by_id = _History(Home.find()), {planned.task.id: planned for planned in job.tasks}
    missing = (planned for planned in job.tasks if planned.task.cache and planned.hit is None)
    return {planned.task.id: _reason(planned, by_id, history) for planned in missing}


def _reason(planned: PlannedTask, by_id: Mapping[str, PlannedTask], history: "_History") -> str:
    if planned.task.is_forced:
        return "--force names it"
    if planned.key:
        return history.why_missing(planned.task.id, planned.task.step, planned.key)
    running = [by_id[need].task for need in planned.task.needs if by_id[need].hit is None]
    if cached := [task.id for task in running if task.cache and by_id[task.id].key]:
        return f"it needs {cached[0]}, which will run"
    if running:
        return f"it depends on what {running[0].id} gives"
    return "no point has the metric that it picks by" if planned.task.gathers else "its code could not be listed"


class _History:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._runs = [Run(home, run_id) for run_id in reversed(run_ids(home)[-_RUNS_SEARCHED:])]
        self._first_tasks = cache(self._first_task_of_each_step)

    def why_missing(self, task_id: str, step: str, key: CacheKey) -> str:
        if (folder := self._home.cache / key.name).is_dir():
            seal = Seal.read(folder)
            return f"its cached output is damaged: {seal.breach(folder) if seal else 'it has no seal'}"
        if load_parts(self._home, key.name) is not None:
            return "it did not finish, or its output was removed"
        for run in self._runs:
            # One run that is damaged must not stop a plan.
            with suppress(LaunchError, OSError):
                if step not in self._first_tasks(run):
                    continue
                earlier = run.status(task_id).key or run.status(self._first_tasks(run)[step]).key
                if earlier and earlier.rpartition("-")[0] == key.name.rpartition("-")[0]:
                    parts = load_parts(self._home, earlier)
                    changes = parts and describe_changes(parts, key.parts)
                    return f"since run {run.id}, {changes}" if changes else f"its key is not that of run {run.id}"
        return "it has not run before"

    @staticmethod
    def _first_task_of_each_step(run: Run) -> dict[str, str]:
        """To compare with, where a sweep has changed the ids of a step's tasks."""
        return {task_id.partition(".")[0]: task_id for task_id in sorted(run.touched_tasks(), reverse=True)}
