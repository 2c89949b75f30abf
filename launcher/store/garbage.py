"""Removing from the state folder what no run uses."""

import json
import os
import re
import resource
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import batched
from pathlib import Path

from ..base.files import try_lock
from ..base.frozen import frozen
from .cache_use import KEY, RUN_ID, CacheUse
from .home import Home
from .runs import Run
from .runtimes import Runtimes

_TRASH = ".trash-"
# An entry, a working folder, a file beside them, or such a file that was left half written.
_CACHE_NAME = re.compile(
    rf"\.?(?P<key>{KEY})(?:\.(?P<run>{RUN_ID}))?(?:\.(?:partial|stamps|seal|log|parts|lock)(?:\.[0-9a-f]{{12}})?)?"
)
_SPARE_DESCRIPTORS = 64


@frozen
class Garbage:
    path: Path
    # With the files that go with it, such as a cache entry's log.
    bytes: int


class Collector:
    """Use it under the state folder's exclusive lock, which keeps runs from being planned meanwhile."""

    def __init__(self, home: Home, kept: Collection[str], active: Collection[str], *, dry_run: bool) -> None:
        """`kept` has the ids of the runs that stay, and `active` of those among them that may have workers."""
        self._home, self._kept, self._active, self._dry_run = home, kept, active, dry_run

    def collect(self, used: CacheUse, before: float | None) -> Iterator[Garbage]:
        """Removes all runs but the kept ones, and the cache entries that are not `used`.

        With `before`, also the compiled programs, checks and hashes that are older.
        """
        home = self._home
        for path in self._inside(home.runs):
            if (re.fullmatch(RUN_ID, path.name) and path.name not in self._kept) or path.name.startswith(_TRASH):
                yield self._remove(path)
        yield from self._collect_cache(used)
        yield from self._collect_runtimes()
        for folder in (*self._inside(home.compiled), home.checks, home.digests) if before else ():
            for path in self._inside(folder):
                with suppress(FileNotFoundError):
                    if path.is_file() and path.lstat().st_mtime < (before or 0):
                        yield self._remove(path)

    def _collect_runtimes(self) -> Iterator[Garbage]:
        """The environments and images that no kept run names. Each is only a copy of what its source has."""
        home = self._home
        if not (paths := [*self._inside(home.environments), *self._inside(home.images)]):
            return
        records = "".join(Run(home, run_id).record_text() for run_id in self._kept)
        names = set(re.findall(r'"environment": "([\w-]+)"', records))
        images = (json.loads(text) for text in set(re.findall(r'"image": ("(?:[^"\\]|\\.)*")', records)))
        names |= {Runtimes(home, None).image_file(image).stem for image in images}
        for path in (path for path in paths if path.stem not in names):
            garbage = self._remove(path)
            yield from [garbage] if path.suffix != ".lock" else []

    def _collect_cache(self, used: CacheUse) -> Iterator[Garbage]:
        unused: dict[str, list[Path]] = defaultdict(list)
        for path in self._inside(self._home.cache):
            if path.name.startswith(_TRASH):
                yield self._remove(path)
            elif not (name := _CACHE_NAME.fullmatch(path.name)) or path.name.endswith(f".{name['run']}"):
                continue
            elif path.suffix == ".partial" and path.is_symlink() and path.readlink().name != name["key"]:
                # Its task's output was not cached, and is in a run's folder.
                if not (self._dry_run or path.exists()):
                    with suppress(FileNotFoundError, IsADirectoryError):
                        path.unlink()
            elif name["run"] and not path.is_symlink():
                if name["run"] not in self._kept:
                    garbage = self._remove(path)
                    yield from [garbage] if path.suffix == ".partial" else []
            elif name["key"] not in used:
                unused[name["key"]].append(path)
        for keys in batched(unused, _most_locks()):
            yield from self._remove_entries({key: unused[key] for key in keys})

    def _remove_entries(self, paths_by_key: dict[str, list[Path]]) -> list[Garbage]:
        """A worker records its key before it takes the key's lock. So with the locks held, one look at the active
        runs' statuses shows every entry that a worker has claimed.
        """
        removed: list[Garbage] = []
        trash: list[Path | None] = []
        with ExitStack() as locks:
            free = [key for key in paths_by_key if self._lock(key, locks)]
            claimed = CacheUse(Run(self._home, run_id) for run_id in self._active)
            for key in (key for key in free if key not in claimed):
                # A worker may have opened a lock's file, and would then lock a file that no other worker can find.
                paths = [path for path in paths_by_key[key] if not (self._active and path.suffix == ".lock")]
                removed += _listed(key, paths)
                trash += [] if self._dry_run else map(_set_aside, paths)
        # Deleting takes long, and no worker need wait for it.
        for folder in filter(None, trash):
            _delete(folder)
        return removed

    def _lock(self, key: str, locks: ExitStack) -> bool:
        path = self._home.cache / f"{key}.lock"
        if not (self._active or path.exists()):
            return True
        return (lock := try_lock(path)) is not None and bool(locks.enter_context(lock))

    def _inside(self, folder: Path) -> list[Path]:
        """The folder's entries, or none if it is a link that leads out of the state folder."""
        is_ours = folder.is_dir() and folder.resolve().is_relative_to(self._home.path.resolve())
        return sorted(folder.iterdir()) if is_ours else []

    def _remove(self, path: Path) -> Garbage:
        return remove(path, dry_run=self._dry_run)


def remove(path: Path, *, dry_run: bool) -> Garbage:
    garbage = Garbage(path, _bytes(path))
    if not dry_run and (trash := _set_aside(path)):
        _delete(trash)
    return garbage


def _most_locks() -> int:
    """How many locks can be held at once, with the limit on open files raised as far as it goes."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return max(1, most - _SPARE_DESCRIPTORS)


def _listed(key: str, paths: Sequence[Path]) -> list[Garbage]:
    """One item for all the paths of a key, under its folder's name. Side files alone are not worth one."""
    folders = (path for path in paths if path.name == key or _is_folder(path))
    return [Garbage(folder, sum(map(_bytes, paths)))] if (folder := next(folders, None)) else []


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _bytes(path: Path) -> int:
    total = 0
    for file in (parent / name for parent, _, names in path.walk() for name in names) if _is_folder(path) else [path]:
        with suppress(OSError):
            total += file.lstat().st_size
    return total


def _set_aside(path: Path) -> Path | None:
    """Removes a file or a link. A folder is renamed, since half of it under its old name would count as a cache hit."""
    if not _is_folder(path):
        path.unlink(missing_ok=True)
        return None
    return path if path.name.startswith(_TRASH) else path.rename(path.with_name(_TRASH + os.urandom(8).hex()))


def _delete(trash: Path) -> None:
    def unless_gone(function: object, path: str, error: BaseException) -> None:
        """A worker may be deleting the same folder."""
        if not isinstance(error, FileNotFoundError):
            raise error

    with suppress(FileNotFoundError):
        trash.chmod(0o700)
        # `Path.walk` lists a link among the files, so nothing outside is touched.
        for parent, folders, _ in trash.walk():
            for name in folders:
                (parent / name).chmod(0o700)
    shutil.rmtree(trash, onexc=unless_gone)
