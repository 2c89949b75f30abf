"""Which cache entries some runs use, or may use where their records are damaged."""

import re
from collections.abc import Iterable

from ..base.errors import Damaged, LaunchError
from ..spec.schema import Task
from .runs import Run

RUN_ID = r"\d{8}-\d{6}-[0-9a-f]{4}"
KEY = r"[\w.-]+-[0-9a-f]{24}"


class CacheUse:
    """Ask it `key in use`."""

    def __init__(self, runs: Iterable[Run]) -> None:
        # By run id, the first damaged status that leaves it open which entries the run uses.
        self.doubts: dict[str, str] = {}
        self._keys: set[str] = set()
        # The lanes, or "command", of which any entry may be in use.
        self._kinds: set[str] = set()
        self._may_use_all = False
        for run in runs:
            self._add(run)

    def __contains__(self, key: str) -> bool:
        return self._may_use_all or key in self._keys or key.rpartition("-")[0] in self._kinds

    def _add(self, run: Run) -> None:
        # A spec may name an entry by its path.
        self._keys.update(re.findall(rf"/({KEY})", run.record_text()))
        try:
            started = run.touched_tasks(strict=True)
        except Damaged as error:
            self._doubt(run, None, error)
            return
        for task_id in started:
            try:
                status = run.status(task_id, strict=True)
            except LaunchError as error:
                self._doubt(run, task_id, error)
            else:
                self._keys.update(re.findall(KEY, f"{status.key} {status.output}"))

    def _doubt(self, run: Run, task_id: str | None, error: LaunchError) -> None:
        """The key of this task is lost, or with no task those of all. A key starts with the name of its lane."""
        self.doubts.setdefault(run.id, str(error))
        try:
            tasks: Iterable[Task] = run.record.tasks if task_id not in run.tasks else [run.tasks[task_id]]
        except LaunchError:
            self._may_use_all = True
        else:
            self._kinds.update(task.lane or "command" for task in tasks if task.cache)
