"""Removing from the state folder what no run uses."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ..base.files import try_lock
from .home import Home
from .runs import Run

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_KEY = re.compile(r"[\w.-]+-[0-9a-f]{24}")
_TRASH = ".trash-"


@dataclass(frozen=True)
class Garbage:
    path: Path
    bytes: int


class Collector:
    """Use it under the state folder's exclusive lock, which keeps runs from being planned meanwhile."""

    def __init__(self, home: Home, *, dry_run: bool) -> None:
        self._home, self._dry_run = home, dry_run

    def readers(self, kept: Collection[str]) -> dict[str, str]:
        """For each run whose folder is named in the record of a kept run, the id of that kept run."""
        named = {run_id: _RUN_ID.findall(Run(self._home, run_id).record_text()) for run_id in kept}
        return {other: run_id for run_id, others in named.items() for other in others if other != run_id}

    def collect(self, kept: Collection[str], active: Collection[str], before: float | None) -> Iterator[Garbage]:
        """Removes all runs but the `kept` ones, and the cache entries that those do not use.

        With `before`, also the compiled programs, checks and hashes that are older.
        """
        home, used = self._home, self._keys_of(kept)
        for path in self._inside(home.runs):
            if (_RUN_ID.fullmatch(path.name) and path.name not in kept) or path.name.startswith(_TRASH):
                yield self._remove(path)
        for path in self._inside(home.cache):
            if path.name.startswith(_TRASH):
                yield self._remove(path)
            elif _KEY.fullmatch(key := path.name.removesuffix(".partial")) and key not in used:
                # A worker records its key before it takes the key's lock.
                with try_lock(home.cache / f"{key}.lock") or nullcontext() as lock:
                    if lock and key not in self._keys_of(active):
                        yield self._remove(path)
        for folder in (*self._inside(home.compiled), home.checks, home.digests) if before else ():
            for path in self._inside(folder):
                if path.is_file() and path.lstat().st_mtime < (before or 0):
                    yield self._remove(path)

    def _keys_of(self, run_ids: Collection[str]) -> set[str]:
        """The cache keys of these runs' tasks, and of the cache entries that their specs name by path."""
        keys: set[str | None] = set()
        for run in (Run(self._home, run_id) for run_id in run_ids):
            keys |= {run.status(task_id, strict=True).key for task_id in run.touched_tasks()}
            keys |= set(re.findall(rf"/({_KEY.pattern})", run.record_text()))
        return {key for key in keys if key}

    def _inside(self, folder: Path) -> list[Path]:
        """The folder's entries, or none if it is a link that leads out of the state folder."""
        is_ours = folder.is_dir() and folder.resolve().is_relative_to(self._home.path.resolve())
        return sorted(folder.iterdir()) if is_ours else []

    def _remove(self, path: Path) -> Garbage:
        is_folder = path.is_dir() and not path.is_symlink()
        files = [Path(parent, name) for parent, _, names in os.walk(path) for name in names] if is_folder else [path]
        garbage = Garbage(path, sum(file.lstat().st_size for file in files))
        if self._dry_run:
            return garbage
        if is_folder:
            # Half a folder under its old name would count as a cache hit.
            trash = path if path.name.startswith(_TRASH) else path.rename(path.with_name(_TRASH + os.urandom(8).hex()))
            # `Path.walk` lists a link among the files, so nothing outside is touched.
            for parent, folders, _ in trash.walk():
                for folder in (parent, *(parent / name for name in folders)):
                    folder.chmod(0o700)
            shutil.rmtree(trash)
        else:
            path.unlink()
        return garbage
