"""Where a task works until its output is whole, and which unfinished work it may go on from."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from ..base.errors import BadValue
from ..base.files import read_json, try_lock, write_json, write_text
from ..spec.schema import Task
from ..store.digests import Digests, Stamp, stamp_of
from ..store.outputs import discard, move
from ..store.runs import Run
from ..store.unfinished import WorkingPlaces, holds_work
from .inputs import Inputs, rewritten
from .lease import Lease
from .processes import end_strays


class WorkingFolders:
    """Work that was begun under one key can be finished under another only as a result that is not cached."""

    def __init__(self, run: Run, task: Task, *, has_locks: bool) -> None:
        self._run, self._task, self._has_locks = run, task, has_locks
        self._places = WorkingPlaces(run, task.id)
        self._has_new_inputs = False
        self.own_output = run.task_folder(task.id) / "output"

    @property
    def own(self) -> Path:
        return self._places.own

    def for_key(self, key: str) -> Path:
        return self._places.for_key(key, is_shared=bool(self._task.lane) and self._has_locks)

    def move_away(self, lease: Lease, earlier_key: str | None) -> None:
        """Goes on in a copy of the work. A lost worker's processes may live on elsewhere, and write to the original."""
        originals = [self.own, *([self.for_key(earlier_key)] if earlier_key else [])]
        self._places.suffix = f".{lease.name}"
        copies = [self.own, *([self.for_key(earlier_key)] if earlier_key else [])]
        for original, copy in zip(originals, copies, strict=True):
            if holds_work(original):
                end_strays(original)
                shutil.copytree(original, copy, symlinks=True, copy_function=_copy_unless_gone)
                _copy_unless_gone(_stamps_file(original), _stamps_file(copy))
        lease.write_text(self._places.suffix_file, self._places.suffix)

    def drop_if_made_from_others(self, made_from: str, earlier_key: str | None) -> None:
        """When a task that this one needs has run again, what this one made of its earlier output is void."""
        marker = self._run.task_folder(self._task.id) / "made-from"
        if marker.exists() and marker.read_text() == made_from:
            return
        if marker.exists():
            self._has_new_inputs = True
            # A lane's key changes with those outputs, and its old folder may be another run's by now.
            of_command = [self.for_key(earlier_key)] if earlier_key and not self._task.lane else []
            for folder in (self.own, self.own_output, *of_command):
                self._discard(folder)
        write_text(marker, made_from)

    def choose(self, key: str | None, earlier_key: str | None) -> Path:
        """The folder to work in. `earlier_key` is the one that the task had in its last attempt."""
        if earlier_key not in (None, key) and holds_work(earlier := self.for_key(str(earlier_key))):
            if not self._task.lane:
                self._take_out_of_cache(earlier)
            elif self._may_continue_lane():
                self._take_unless_in_use(earlier, str(earlier_key))
        elif key and self._was_disturbed(self.for_key(key)):
            self.set_aside(self.for_key(key))
        folder = self.own if key is None or holds_work(self.own) else self.for_key(key)
        if holds_work(folder):
            end_strays(folder)
        else:
            # The link that an earlier publication left.
            folder.unlink(missing_ok=True)
            folder.mkdir()
        return folder

    def set_aside(self, folder: Path) -> None:
        """For unfinished work whose inputs changed under it. A lane's checkpoint could mix them, and so is dropped."""
        if self._task.lane:
            self._discard(folder)
        elif folder != self.own:
            self._take_out_of_cache(folder)

    def note_start(self, folder: Path, inputs: Inputs) -> None:
        """If the worker is killed, the next one has to find out whether the inputs changed meanwhile."""
        if folder != self.own and self._has_locks:
            write_json(_stamps_file(folder), inputs.stamps)

    def note_end(self, folder: Path) -> None:
        _stamps_file(folder).unlink(missing_ok=True)

    def newer_inputs(self, code: Sequence[str]) -> list[str]:
        """The files of the inputs and the `code` that were written after the work in the run's own folder began."""
        begun = (self._run.task_folder(self._task.id) / "made-from").stat().st_mtime
        return Digests(self._run.home).written_since(list(dict.fromkeys([*self._task.files, *code])), begun)

    def _was_disturbed(self, folder: Path) -> bool:
        with suppress(FileNotFoundError, ValueError, BadValue):
            stored = read_json(dict[str, list[int] | None], _stamps_file(folder))
            # A file that is gone may be the copy in a snapshot that `gc` has removed.
            now = {path: stamp for path in stored if (stamp := stamp_of(path))}
            before: Mapping[str, Stamp | None] = {path: tuple(stored[path] or ()) for path in now}
            return holds_work(folder) and bool(rewritten(before, now))
        return False

    def _may_continue_lane(self) -> bool:
        """Whether a checkpoint under another key is of the same data, and the key differs for a harmless reason.

        The first release made its keys otherwise, and a resume may have been told to change the code or the cards.
        """
        record = self._run.record
        if any(self._task.id in resume.continued for resume in record.resumes[-1:]):
            return not self._has_new_inputs
        return record.format == 1 and not Digests(self._run.home).written_since(self._task.files, record.created)

    def _take_unless_in_use(self, folder: Path, key: str) -> None:
        """Another run, which still has the earlier code, may be going on from the same checkpoint."""
        if lock := try_lock(self._run.home.cache / f"{key}.lock") if self._has_locks else nullcontext():
            with lock:
                self._take_out_of_cache(folder)

    def _take_out_of_cache(self, folder: Path) -> None:
        end_strays(folder)
        self._discard(self.own)
        move(folder, self.own)
        self.note_end(folder)

    def _discard(self, folder: Path) -> None:
        if holds_work(folder):
            end_strays(folder)
        discard(folder)


def _copy_unless_gone(source: str | Path, destination: str | Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copy2(source, destination)


def _stamps_file(folder: Path) -> Path:
    return folder.with_suffix(".stamps")
