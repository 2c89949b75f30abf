"""Hashes of the contents of files and folders."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from ..base.files import read_json, write_json
from .home import Home

# Smaller files are hashed every time, so that two edits within one tick of the clock cannot look the same.
_REMEMBERED_BYTES = 8 * 2**20


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Digests:
    """Reads each path once. A large file's hash is kept in the state folder until its inode changes."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._known: dict[tuple[Path, str], str] = {}

    def of(self, path: Path, suffix: str = "") -> str:
        """Of a folder, only the files that end in `suffix` count."""
        if (path, suffix) not in self._known:
            self._known[path, suffix] = self._folder(path, suffix) if path.is_dir() else self._file(path)
        return self._known[path, suffix]

    def _folder(self, folder: Path, suffix: str) -> str:
        files, visited = {}, {self._home.path.resolve()}
        for parent, folders, names in os.walk(folder, followlinks=True):
            if (real := Path(parent).resolve()) in visited:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(set(folders) - {".git", ".cache", "__pycache__"})
            for path in (Path(parent, name) for name in names if name.endswith(suffix)):
                if path.is_file():
                    files[str(path.relative_to(folder))] = self._file(path)
        return digest_of(files)

    def _file(self, path: Path) -> str:
        stat = path.stat()
        identity = (str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = self._home.digests / digest_of(identity) if stat.st_size >= _REMEMBERED_BYTES else None
        if memo is not None:
            with suppress(OSError, ValueError):
                return read_json(str, memo)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if memo is not None:
            with suppress(OSError):
                write_json(memo, digest)
        return digest
