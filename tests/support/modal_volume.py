"""One container's copy of a Modal volume. A write leaves it only by a commit, and enters it only by a reload."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

FOLDER = "folder"


def _stamp(status):
    return (
        FOLDER if stat.S_ISDIR(status.st_mode) else (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino)
    )


def scan(root):
    """By path from `root`, a value that changes when the file does."""
    found, waiting = {}, [""]
    while waiting:
        prefix = waiting.pop()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found[prefix + entry.name] = stamp = _stamp(entry.stat(follow_symlinks=False))
                    waiting += [f"{prefix}{entry.name}/"] * (stamp == FOLDER)
    return found


def _carry(names, source, now, known, destination, known_there):
    """Makes these paths in `destination` what they are in `source`, and notes that in the two `known`."""
    for name in sorted(names, reverse=True):
        if name not in now or (now[name] == FOLDER) != (known.get(name) == FOLDER):
            # A folder stays if someone else has put a file in it.
            with suppress(OSError):
                (os.rmdir if known.get(name) == FOLDER else os.unlink)(f"{destination}/{name}")
            known.pop(name, None)
            known_there.pop(name, None)
    for name in sorted(names & now.keys()):
        path = Path(destination, name)
        # A running container may have renamed the file since the scan.
        with suppress(FileNotFoundError, NotADirectoryError):
            if now[name] == FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            else:
                if not path.parent.is_dir():
                    path.parent.mkdir(parents=True)
                partial = shutil.copy2(f"{source}/{name}", path.with_name(".carried"), follow_symlinks=False)
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                Path(partial).replace(path)
            known[name], known_there[name] = now[name], _stamp(path.lstat())


def _differing(now, known):
    return {name for name, _ in now.items() ^ known.items()}


class VolumeCopy:
    """The last commit of a file wins."""

    def __init__(self, volume, folder):
        self.volume, self.folder, self._shared, self._own = volume, folder, {}, {}
        folder.mkdir()
        self.reload()

    def commit(self, includes=lambda name: True):
        now = scan(self.folder)
        _carry(
            set(filter(includes, _differing(now, self._own))), self.folder, now, self._own, self.volume, self._shared
        )

    def reload(self):
        now = scan(self.volume)
        if changed := _differing(now, self._shared):
            uncommitted = _differing(scan(self.folder), self._own)
            _carry(changed - uncommitted, self.volume, now, self._shared, self.folder, self._own)
