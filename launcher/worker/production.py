"""Finding a task's output, or publishing the one that it has made, under a key only if that key is true of it."""

import shutil
from dataclasses import replace
from pathlib import Path

from ..base.files import write_text
from ..rules.plan import Plan
from ..store import cache
from ..store.code import Code
from ..store.gathering import write_gather_folders
from ..store.key_changes import name_some, save_parts
from ..store.metrics import with_output
from ..store.outputs import make_writable, prepare_to_publish, publish
from ..store.records import State, TaskStatus
from ..store.runs import Run
from ..store.seals import Seal
from .folders import WorkingFolders
from .inputs import Inputs
from .lease import Lease


class Production:
    """In order: `find`; with nothing found, `begin`; and after the task's attempts, `publish` or `leave_unfinished`."""

    def __init__(
        self, run: Run, task_id: str, plan: Plan, code: Code, earlier_key: str | None, *, has_locks: bool
    ) -> None:
        self._run, self._task, self._code = run, run.placed_task(task_id), code
        self._earlier_key, self._has_locks = earlier_key, has_locks
        self._inputs = Inputs(run, task_id, plan, code)
        self._warnings = self._inputs.check_outputs()
        self._folders = WorkingFolders(run, self._task, has_locks=has_locks)
        self._folder = self._folders.own
        self.key = self._inputs.key.name if self._inputs.key and self._task.cache else None

    def find(self, status: TaskStatus) -> TaskStatus | None:
        """A cache hit, or an output that an earlier worker published and did not live to record."""
        self._folders.drop_if_made_from_others(self._inputs.made_from, self._earlier_key)
        hit = cache.lookup(self._run.home, self.key, status) if self.key else None
        if self._task.is_forced and self._is_to_be_replaced(hit):
            hit = None
        if hit:
            self._warn_of_edits()
            hit = self._inputs.gathered.note_in(replace(hit, warnings=(*hit.warnings, *self._warnings)))
            cache.record_hit(self._run, self._task.id, hit)
            return hit
        if not (output := self._folders.own_output).is_dir():
            return None
        if seal := Seal.read(output):
            if seal.breach(output, allows_new_files=True):
                return None
            # Its warnings were in the status that is lost.
            self._warn_of_edits()
            if not self._warn_of_newer_inputs("after this task was begun, so its result may come from either version"):
                self._warnings += [_NOT_CACHED] * self._task.cache
            return self._succeeded(status, output, seal)
        # The first release made no seals, and so its outputs have no version.
        is_released = self._run.record.format == 1 and not any(self._inputs.versions)
        return self._succeeded(status, output, None) if is_released and not self._task.cache else None

    def _is_to_be_replaced(self, hit: TaskStatus | None) -> bool:
        """Whether the entry is what a forced task first found, and not what it has since published itself."""
        marker, version = self._run.task_folder(self._task.id) / "replaces", str(hit and hit.version)
        if not marker.exists():
            write_text(marker, version)
        return marker.read_text() == version

    def begin(self) -> Path:
        """The folder to work in, which holds what earlier attempts have left."""
        self._folder = self._folders.choose(self.key, self._earlier_key)
        make_writable(self._folder)
        write_gather_folders(self._run, self._inputs.gathered.task)
        self._folders.note_start(self._folder, self._inputs)
        if self.key and self._inputs.key:
            save_parts(self._run.home, self._inputs.key)
        if self._task.cache and self._folder == self._folders.own:
            self._warnings.append(_NOT_ALL_FROM_THIS_KEY if self.key else _UNKNOWN_CODE)
        elif self._folder == self._folders.own and any(self._folder.iterdir()):
            self._warn_of_newer_inputs("between two attempts, so this result may mix both")
        self._warn_of_edits()
        return self._folder

    def leave_unfinished(self) -> None:
        if self._inputs.changed():
            self._folders.set_aside(self._folder)
        self._folders.note_end(self._folder)

    def seal(self) -> Seal:
        """The slow part of publishing, which may be abandoned."""
        if self._folder == self._folders.own:
            self.key = None
        if change := self._inputs.changed():
            self._warnings.append(self._explain(change))
            self.key = None
        return prepare_to_publish(self._folder, for_cache=self.key is not None, trusts_times=self._has_locks)

    def publish(self, status: TaskStatus, seal: Seal, lease: Lease | None = None) -> TaskStatus:
        home, log = self._run.home, self._run.log(self._task.id)
        final = home.cache / self.key if self.key else self._folders.own_output
        guard = lease.guard if lease else Path
        if self.key and log.is_file():
            shutil.copyfile(log, guard(cache.entry_log(home, self.key)))
        publish(guard(self._folder), guard(final), seal)
        self._folders.note_end(self._folder)
        return self._succeeded(status, final, seal)

    def _succeeded(self, status: TaskStatus, output: Path, seal: Seal | None) -> TaskStatus:
        version, key = seal.version if seal else None, self._inputs.key
        is_in_cache = output != self._folders.own_output
        # What was meant for the cache and did not get there was made in a way that no key describes.
        recipe = version if self._task.cache or key is None else key.name
        status = replace(
            status,
            state=State.SUCCEEDED,
            key=self.key if is_in_cache else None,
            version=version,
            recipe=None if is_in_cache else recipe,
        )
        status = with_output(status, self._run.home, output)
        return self._inputs.gathered.note_in(replace(status, warnings=(*status.warnings, *self._warnings)))

    def _warn_of_edits(self) -> None:
        if edited := self._code.edited(self._task.id, self._run.home):
            self._warnings.append(
                f"{name_some(edited)} changed after the run was submitted, so not all its tasks ran the same code."
            )

    def _warn_of_newer_inputs(self, when_and_so: str) -> bool:
        """Goes by the files' times, which also show an edit that was undone."""
        newer = self._folders.newer_inputs(self._code.locations(self._task.id, self._run.home))
        if names := [name.removeprefix(f"{self._run.directory}/") for name in newer]:
            self._warnings.append(f"{name_some(names)} changed {when_and_so}.")
        return bool(names)

    def _explain(self, change: str) -> str:
        if not self._task.cache:
            return f"{change} while this task ran, so its result may come from either version."
        advice = "" if self._task.lane else " If the job itself writes a file, leave it out with `code: ['!NAME']`."
        return f"{change} while this task ran, so its result may come from either version, and is not cached.{advice}"


_NOT_ALL_FROM_THIS_KEY = (
    "this task went on from work that was begun with other inputs or code, so its result is not cached. "
    "`launch run` starts it afresh."
)
_NOT_CACHED = "this result was not cached, and the record of why is lost. `launch run` makes it afresh."
_UNKNOWN_CODE = "this task's code was not listed when the run was submitted, so its result is not cached."
