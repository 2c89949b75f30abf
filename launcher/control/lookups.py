"""Listing a job's code, and looking its tasks up in the cache, before any of them starts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..backends import Backend
from ..base.errors import BadValue, LaunchError
from ..rules.plan import Plan
from ..spec.schema import Task, keyed_tasks
from ..store import cache
from ..store.code import CodeLister
from ..store.digests import Digests
from ..store.gathering import gather
from ..store.home import Home
from ..store.keys import CacheKey, Interpreters, KeyMaker, output_identity
from ..store.records import TaskStatus
from ..store.runtimes import Runtimes


class Lookups:
    """`finished` has the statuses of the tasks that a resume keeps."""

    def __init__(
        self,
        home: Home,
        directory: str,
        tasks: Sequence[Task],
        backend: Backend,
        finished: Mapping[str, TaskStatus] | None = None,
    ) -> None:
        self._tasks, self._statuses = {task.id: task for task in tasks}, dict(finished or {})
        self._home, self._backend = home, backend
        self._interpreters = Interpreters(backend.inherited(), Runtimes(home, backend.engine))
        self._lister = CodeLister(Path(directory), home, digests := Digests(home))
        self._maker = KeyMaker(home, directory, self._tasks, self._lister.code, self._interpreters, digests)
        self._identities = {
            task_id: output_identity(status.key, status.version)
            for task_id, status in (finished or {}).items()
            if status.key
        }
        self.code = self._lister.code
        self.warnings: list[str] = []

    def list_code(self, tasks: Sequence[Task]) -> None:
        """Of the tasks with a key. In a local run other commands' code is watched too, as it may change among them."""
        keyed = keyed_tasks(tasks)
        is_watched = not self._backend.is_remote and sum(task.lane is None for task in tasks) > 1
        first_watched: dict[str, str] = {}
        for task in tasks:
            if task.lane:
                self._lister.add_lane(task)
            elif task.id in keyed:
                self._add_command(task, is_keyed=True)
            elif is_watched and (first := first_watched.setdefault(task.step, task.id)) == task.id:
                self._add_command(task, is_keyed=False)
            elif is_watched and first in self.code.groups_of:
                # Reading every command of a large sweep would slow its start, and they seldom name different scripts.
                self.code.groups_of[task.id] = self.code.groups_of[first]
        self._lister.finish()
        if problem := self._lister.problem:
            loss = "no command is cached" if keyed - {task.id for task in tasks if task.lane} else "edits go unnoticed"
            self.warnings.append(f"{problem}, too many to search, so {loss}. Name a step's files in `code`.")

    def _add_command(self, task: Task, *, is_keyed: bool) -> None:
        is_here = self._backend.shares_files and not task.options.image
        search_path = self._interpreters.of(task).search_path if is_keyed and is_here else ()
        try:
            self._lister.add_command(task, search_path, is_keyed=is_keyed)
        except BadValue as error:
            raise BadValue(("steps", task.step, *error.key), error.problem) from None

    def look_up(self, task: Task, plan: Plan) -> tuple[CacheKey | None, TaskStatus | None]:
        """The task's key and its hit. Neither is known until all that it needs is in the cache. Call it in order."""
        if not (task.cache and all(need in self._identities for need in task.needs)):
            return None, None
        try:
            gathered = gather(task, self._tasks, self._statuses)
        except LaunchError:
            # Its worker finds the same, and records it as the task's failure.
            return None, None
        key = self._maker.key(gathered.task, plan, self._identities)
        if key and not task.is_forced and (hit := cache.lookup(self._home, key.name, TaskStatus(plan=plan))):
            self._identities[task.id], self._statuses[task.id] = output_identity(key.name, hit.version), hit
            return key, gathered.note_in(hit)
        return key, None
