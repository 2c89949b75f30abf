"""Hashes of the contents of files and folders."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..base.files import read_json, write_json
from ..base.threads import map_reading
from .home import Home

# Smaller files are hashed every time, so that two edits within one tick of the clock cannot look the same.
_REMEMBERED_BYTES = 8 * 2**20
# A larger file is hashed in pieces of this size, side by side. One core takes seconds for each GiB of a model.
_PIECE_BYTES = 64 * 2**20
_READ_BYTES = 2**20

# A file's size, modification time, inode and inode time. Its contents cannot change while these stay the same.
type Stamp = tuple[int, ...]


def stamp_of(path: str) -> Stamp | None:
    """None if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a project's files would slow every task)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _contents_digest(path: Path, size: int) -> str:
    with path.open("rb") as file:
        if size <= _PIECE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()

        def piece_digest(start: int) -> str:
            digest = hashlib.sha256()
            for offset in range(start, min(start + _PIECE_BYTES, size), _READ_BYTES):
                digest.update(os.pread(file.fileno(), _READ_BYTES, offset))
            return digest.hexdigest()

        return digest_of(map_reading(piece_digest, range(0, size, _PIECE_BYTES), size))


class Digests:
    """Reads each path once. A large file's hash is kept in the state folder until its inode changes."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._known: dict[tuple[Path, str], str] = {}

    def of(self, path: Path, suffix: str = "") -> str:
        """Of a folder, only the files that end in `suffix` count."""
        if (path, suffix) not in self._known:
            if path.is_dir():
                files = (file for file in self.files_of(path) if file.name.endswith(suffix))
                self._known[path, suffix] = digest_of({str(file.relative_to(path)): self._file(file) for file in files})
            else:
                self._known[path, suffix] = self._file(path)
        return self._known[path, suffix]

    def files_of(self, path: Path) -> Iterator[Path]:
        """The files that count towards a folder's digest, through links. Any other path gives itself."""
        if not path.is_dir():
            yield path
        visited = {self._home.path.resolve()}
        for parent, folders, names in os.walk(path, followlinks=True):
            if (real := Path(parent).resolve()) in visited:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(set(folders) - {".git", ".cache", "__pycache__"})
            yield from (file for name in names if (file := Path(parent, name)).is_file())

    def written_since(self, paths: Iterable[str], moment: float) -> list[str]:
        """Those of the files and folders that were removed, or in which a file was written, added or removed."""

        def is_newer(path: Path) -> bool:
            files = list(self.files_of(path))
            folders = {file.parent for file in files} | {path} if path.is_dir() else set()
            return any((stamp := stamp_of(str(each))) is None or stamp[1] > moment * 1e9 for each in (*files, *folders))

        return [path for path in paths if is_newer(Path(path))]

    def _file(self, path: Path) -> str:
        stat = path.stat()
        identity = (str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = self._home.digests / digest_of(identity) if stat.st_size >= _REMEMBERED_BYTES else None
        if memo is not None:
            with suppress(OSError, ValueError):
                return read_json(str, memo)
        digest = _contents_digest(path, stat.st_size)
        if memo is not None:
            with suppress(OSError):
                write_json(memo, digest)
        return digest
