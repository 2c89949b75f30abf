"""Whether a child that ran out of time has saved work to go on from. Nothing is known of a checkpoint's format."""

import ctypes
import os
import re
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..protocol import CURVES_FILE, METRICS_FILE, TENSORBOARD_FOLDER, WARNINGS_FILE

# Both are searched for in the name of a file, and in those of the folders between it and the output folder.
_TEMPORARY = re.compile(r"(?i)(^|[._-])(te?mp|partial|incomplete)([._\d-]|$)|^tmp\w{8}|\.(part|lock)$|^\.|~$")
_LOG = re.compile(r"(?i)\.(log|out|err)(\.\d+)?$|^(log|stdout|stderr)(\.\w+)?$|tfevents|^wandb$")
_REPORTS = {CURVES_FILE, METRICS_FILE, TENSORBOARD_FOLDER, WARNINGS_FILE}

_END_BYTES = 4096
# Reading the end of every file would hold up the signal. A log is among the newest.
_MOST_ENDS_READ = 200
_IN_MOVED_TO = 0x80
_INOTIFY_EVENT = struct.Struct("iIII")
_LIBC = ctypes.CDLL(None)


class Version(NamedTuple):
    modified: int
    size: int
    inode: int


def saved_files(folder: Path) -> dict[Path, Version]:
    """The files that, going by their names, could be part of a checkpoint."""
    files = {}
    for parent, folders, names in folder.walk():
        folders[:] = filter(_may_be_saved_work, folders)
        for path in (parent / name for name in filter(_may_be_saved_work, names)):
            with suppress(OSError):
                files[path] = Version((status := path.lstat()).st_mtime_ns, status.st_size, status.st_ino)
    return files


def _may_be_saved_work(name: str) -> bool:
    return not (name in _REPORTS or _TEMPORARY.search(name) or _LOG.search(name))


class CheckpointWatch(ExitStack):
    """Make it just before the child is told to stop, and ask it once all the child's processes have ended."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._events = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events >= 0:
            self.callback(os.close, self._events)
        self._watched = {
            _LIBC.inotify_add_watch(self._events, bytes(parent), _IN_MOVED_TO): parent for parent, _, _ in folder.walk()
        }
        self._before = saved_files(folder)
        newest = sorted(self._before, key=self._before.__getitem__)[-_MOST_ENDS_READ:]
        self._ends = {path: _bytes_before(path, self._before[path].size) for path in newest}
        self._being_written = _inodes_being_written(folder)

    def has_checkpoint(self, *, was_cut_short: bool, died_of_signal: bool) -> bool:
        """If the child `was_cut_short`, any file may be half written, except one that got its name by a rename."""
        now = saved_files(self._folder)
        changed = [path for path, version in now.items() if version != self._before.get(path)]
        renamed = self._renamed()
        if any(not renamed.isdisjoint((path, *path.parents)) for path in changed):
            return True
        unfinished = self._being_written if died_of_signal else set()
        return not was_cut_short and any(
            now[path].inode not in unfinished and not self._only_grew(path, now[path]) for path in changed
        )

    def _only_grew(self, path: Path, now: Version) -> bool:
        before = self._before.get(path)
        if before is None or now.inode != before.inode or now.size <= before.size:
            return False
        return _bytes_before(path, before.size) == self._ends.get(path)

    def _renamed(self) -> set[Path]:
        paths = set()
        with suppress(OSError):
            while events := os.read(self._events, 1 << 16):
                while events:
                    watch, _, _, length = _INOTIFY_EVENT.unpack_from(events)
                    end = _INOTIFY_EVENT.size + length
                    name, events = events[_INOTIFY_EVENT.size : end].rstrip(b"\0"), events[end:]
                    if name and watch in self._watched:
                        paths.add(self._watched[watch] / os.fsdecode(name))
        return paths


def _bytes_before(path: Path, offset: int) -> bytes:
    with suppress(OSError):
        # Opening a named pipe would block.
        if path.is_file():
            with path.open("rb") as file:
                file.seek(start := max(offset - _END_BYTES, 0))
                return file.read(offset - start)
    return b""


def _inodes_being_written(folder: Path) -> set[int]:
    import psutil  # It takes 10 ms to import, and only a task that runs out of time needs it here.

    inodes, folder = set(), folder.resolve()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            paths = (Path(file.path) for file in process.open_files() if file.mode != "r")
            inodes |= {path.stat().st_ino for path in paths if path.is_relative_to(folder)}
    return inodes
