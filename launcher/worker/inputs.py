"""What a task reads: its key when it starts, and whether any of that has changed by the time that it ends."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..base.errors import LaunchError
from ..base.files import expand_glob
from ..rules.plan import Plan
from ..spec.schema import Task
from ..store import cache
from ..store.code import Code
from ..store.digests import Digests, Stamp, digest_of, stamp_of
from ..store.gathering import gather_in_run, outputs_read
from ..store.key_changes import describe_changes, name_some
from ..store.keys import CacheKey, Interpreters, KeyMaker, output_identity
from ..store.outputs import damage
from ..store.records import TaskStatus
from ..store.runs import Run
from ..store.runtimes import Runtimes


class Inputs:
    """Make it once the tasks that this one needs are done."""

    def __init__(self, run: Run, task_id: str, plan: Plan, code: Code) -> None:
        self.gathered = gather_in_run(run, run.tasks[task_id])
        self._run, self._task, self._plan, self._code = run, self.gathered.task, plan, code
        self._read = outputs_read(self._task)
        self._files, self._digests = run.placed_task(task_id).files, Digests(run.home)
        self._is_keyed = task_id in run.keyed_tasks
        self._needs = {need: run.status(need) for need in self._task.needs}
        # Of the outputs that the task is made from. Work that was begun from others must not be continued.
        self.versions = [status.version for status in self._needs.values()]
        self.made_from = digest_of(self.versions)
        # Taken before anything is hashed, so that no change falls between the two.
        self.stamps = self._stamps()
        self.key = self._key(self._digests) if self._is_keyed else None

    def check_outputs(self) -> list[str]:
        """Raises if a cached output that the task reads is damaged. Returns warnings of changes to uncached ones.

        Steps may hand an uncached output along and change it in place, and a key goes by what that holds now.
        """
        warnings = []
        for need in self._read:
            status = self._needs[need]
            if not (problem := damage(self._run, status)):
                continue
            message = f"the output of {need} is not as it was published: {problem}"
            if status.key or not (self._run.home.path / str(status.output)).is_dir():
                remake = "`launch resume`" if self._run.record.backend != "modal" else "Running the spec again"
                raise LaunchError(f"{message}. {remake} makes it anew. A step must write only to its own output.")
            warnings.append(f"{message}.")
        return warnings

    def changed(self) -> str | None:
        """What has changed since the task started, so that its result does not belong to its key."""
        stamps = self._stamps()
        if written := rewritten(self.stamps, stamps):
            return f"{name_some([path.removeprefix(f'{self._run.directory}/') for path in written])} changed"
        if self._run.record.snapshot is None:
            matches = (path for pattern in self._task.input_globs for path in expand_glob(pattern, self._run.directory))
            if new := sorted(set(matches) - set(self._task.files)):
                return f"{name_some(new)} came to match its inputs"
        for need in self._read:
            if self._needs[need].key and (problem := damage(self._run, self._needs[need])):
                return f"the output of {need} changed ({problem})"
        # Files are read again only if their inodes have changed, as they do for a hard link or a restored time.
        later = self.key and self._key(self._digests if stamps == self.stamps else Digests(self._run.home))
        return describe_changes(self.key.parts, later.parts) or None if self.key and later else None

    def _stamps(self) -> dict[str, Stamp | None]:
        paths = list(self._files)
        if self._is_keyed:
            read = (self._needs[need] for need in self._read)
            paths += [str(self._run.output(status)) for status in read if status.key is None]
        files = [str(file) for path in paths for file in self._digests.files_of(Path(path))]
        files += self._code.locations(self._task.id, self._run.home)
        return {path: stamp_of(path) for path in files}

    def _key(self, digests: Digests) -> CacheKey | None:
        upstream = {}
        for need, status in self._needs.items():
            if status.key:
                upstream[need] = output_identity(status.key, status.version)
            else:
                # A step that is only listed in `needs` acts elsewhere than in its output, so how it ran counts too.
                recipe = status.recipe if need in self._task.follows else ""
                output = self._run.home.path / str(status.output)
                upstream[need] = f"{recipe}+{digests.of(output) if output.is_dir() else None}"
        run, interpreters = self._run, Interpreters(os.environ, Runtimes.of_run(self._run))
        maker = KeyMaker(run.home, run.record.directory, run.tasks, self._code, interpreters, digests)
        return maker.key(self._task, self._plan, upstream, self._files)


def find_hit(run: Run, task: Task, plan: Plan, code: Code) -> TaskStatus | None:
    """For a task whose needs are done, before it is given a card. On an error its worker runs, and records that."""
    with suppress(LaunchError, OSError):
        if task.cache and not task.is_forced:
            inputs = Inputs(run, task.id, plan, code)
            hit = cache.lookup(run.home, inputs.key.name, TaskStatus(plan=plan)) if inputs.key else None
            return hit and inputs.gathered.note_in(hit)
    return None


def rewritten(before: Mapping[str, Stamp | None], after: Mapping[str, Stamp | None]) -> list[str]:
    """The files that were added, removed, replaced or written to. That counts even if they hold the same again."""

    def without_inode_time(stamp: Stamp | None) -> object:
        return stamp and stamp[:-1]

    paths = {**before, **after}
    return [path for path in paths if without_inode_time(before.get(path)) != without_inode_time(after.get(path))]
