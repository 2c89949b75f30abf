"""Seals: what a finished output held when it was published, so that a later change to it is noticed.

A seal is a file beside its output. Checking one costs a `stat` for each file, and reads only files whose times differ.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import NamedTuple, Self

from ..base.errors import LaunchError
from ..base.files import write_text
from ..base.frozen import frozen_kw_only
from ..base.threads import map_reading

FORMAT = 1

# Of a larger file only evenly spaced blocks are hashed, so that publishing a large model does not read it all again.
_WHOLE_FILE_BYTES = 64 * 2**20
_BLOCKS, _BLOCK_BYTES = 64, 64 * 1024


class Mark(NamedTuple):
    """One file or link. A link's `digest` is its target."""

    size: int
    mode: int
    modified_ns: int
    changed_ns: int
    digest: str


@frozen_kw_only
class Seal:
    format: int = FORMAT
    # New each time that an output is made. Its followers' keys hold it, so they are made again with it.
    version: str
    # By the path from the output's folder.
    marks: dict[str, Mark] = field(default_factory=dict)
    # False on a file system whose times differ from one machine to the next.
    trusts_times: bool = True

    @classmethod
    def of(cls, folder: Path, version: str | None = None, *, trusts_times: bool = True) -> Self:
        files = dict(files_in(folder))
        size = sum(status.st_size for status in files.values())
        marks = dict(zip(files, map_reading(lambda name: _mark(folder / name, files[name]), files, size), strict=True))
        return cls(version=version or os.urandom(8).hex(), marks=marks, trusts_times=trusts_times)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the output has no seal, or a damaged one."""
        try:
            fields = json.loads(seal_path(folder).read_bytes())
            if fields["format"] > FORMAT:
                raise LaunchError(f"{seal_path(folder)} was written by a newer release. Upgrade launch.")
            return cls(**fields | {"marks": {name: Mark(*mark) for name, mark in fields["marks"].items()}})
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def write(self, folder: Path) -> None:
        write_text(seal_path(folder), json.dumps(vars(self)))

    def breach(self, folder: Path, *, allows_new_files: bool = False) -> str | None:
        """The first way in which the folder differs from the seal, as in "model.bin was changed"."""
        if not folder.is_dir():
            return "it was removed"
        present, touched = dict(files_in(folder)), {}
        for name, mark in self.marks.items():
            if (now := present.pop(name, None)) is None:
                return f"{name} was removed"
            if (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == (mark.size, mark.modified_ns, mark.changed_ns):
                continue
            # The samples of a large file can miss a write, so its modification time has to vouch for it.
            was_written = self.trusts_times and now.st_mtime_ns // 10**9 != mark.modified_ns // 10**9
            if now.st_size != mark.size or (was_written and mark.size > _WHOLE_FILE_BYTES):
                return f"{name} was changed"
            touched[name] = _mark(folder / name, now)
            if touched[name].digest != mark.digest:
                return f"{name} was changed"
        if present and not allows_new_files:
            return f"{min(present)} was added"
        if touched and self.trusts_times and Seal.read(folder) == self:
            # A hard link or a copy changes only the times. With the new ones, the next check reads nothing.
            with suppress(OSError):
                replace(self, marks=self.marks | touched).write(folder)
        return None


def seal_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.seal")


def files_in(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """The files and links in a folder, at any depth. Bytecode is left out, since importing a file writes it."""
    waiting = [""]
    while waiting:
        prefix = waiting.pop()
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield prefix + entry.name, entry.stat(follow_symlinks=False)
                elif entry.name != "__pycache__" and os.access(entry, os.R_OK | os.X_OK):
                    waiting.append(f"{prefix}{entry.name}/")


def _mark(path: Path, status: os.stat_result) -> Mark:
    return Mark(status.st_size, status.st_mode, status.st_mtime_ns, status.st_ctime_ns, _digest(path, status))


def _digest(path: Path, status: os.stat_result) -> str:
    if stat.S_ISLNK(status.st_mode):
        return str(path.readlink())
    if not (stat.S_ISREG(status.st_mode) and status.st_size and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        if status.st_size <= _WHOLE_FILE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        starts = ((status.st_size - _BLOCK_BYTES) * index // (_BLOCKS - 1) for index in range(_BLOCKS))
        return hashlib.sha256(b"".join(os.pread(file.fileno(), _BLOCK_BYTES, start) for start in starts)).hexdigest()
