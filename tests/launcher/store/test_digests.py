"""Hashes of files that are large enough to be read in pieces."""

import os
import shutil

from launcher.store.digests import Digests
from launcher.store.home import Home

MIB = 2**20


def test_every_piece_of_a_large_file_counts(tmp_path):
    path, size = tmp_path / "large", 130 * MIB + 7
    path.touch()
    os.truncate(path, size)

    def digest(path):
        return Digests(Home(tmp_path / "home")).of(path)

    seen = [digest(path)]
    for offset in (0, 64 * MIB - 1, 64 * MIB, size - 1, size):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"x", offset)
        seen.append(digest(path))
    assert len(set(seen)) == len(seen)
    assert digest(shutil.copyfile(path, tmp_path / "copy")) == seen[-1]
