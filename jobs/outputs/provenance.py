"""What an output was made from: a record of its steps and settings, and hashes of the text that it has seen."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from launcher.lane import LaneError

from ..inputs.completeness import MAKE_AGAIN, read_json_object
from ..packages import PACKAGES

FORMAT = 1

type JsonObject = dict[str, Any]

_RECORD = "provenance.json"
_SEEN = "seen.npy"
_HASHES_IN_MEMORY = 2**22


def write_provenance(folder: Path, lane: str, settings: Any, *, sources: Iterable[Path], **facts: object) -> None:
    """Writes provenance.json. `sources` are the folders this output was made from, whose records it includes."""
    record = {
        "format": FORMAT,
        "lane": lane,
        "settings": asdict(settings),
        "versions": {name: version(name) for name in PACKAGES},
        **facts,
        "sources": [earlier for source in sources if (earlier := read_provenance(source))],
    }
    (folder / _RECORD).write_text(json.dumps(record, indent=2, default=str))


def read_provenance(folder: Path) -> JsonObject | None:
    return read_versioned(folder / _RECORD, FORMAT) if (folder / _RECORD).is_file() else None


def require_provenance(folder: Path) -> JsonObject:
    return read_versioned(folder / _RECORD, FORMAT)


def read_versioned(path: Path, newest: int) -> JsonObject:
    """Reads a JSON record, and refuses one whose format version is above `newest`."""
    record = read_json_object(path)
    if not isinstance(record.get("format"), int):
        raise LaneError(f"{path} has no `format`, so no lane wrote it. Rename it, or give a lane's output.")
    if record["format"] > newest:
        raise LaneError(f"{path} has format {record['format']}, and this release reads up to {newest}. Upgrade launch.")
    return record


def write_seen(folder: Path, fingerprints: Iterable[np.ndarray]) -> None:
    """Writes the distinct hashes in sorted order, in bounded memory. `eval` uses them to detect text seen before.

    The hashes wait on disk, and each pass collects those with the same leading bits. Hashes are spread evenly, so every
    pass holds about as many.
    """
    with tempfile.TemporaryFile(dir=folder) as unsorted, tempfile.TemporaryFile(dir=folder) as merged:
        for hashes in fingerprints:
            hashes.tofile(unsorted)
        bits = (unsorted.tell() // 8 // _HASHES_IN_MEMORY).bit_length()
        for prefix in range(2**bits):
            unsorted.seek(0)
            distinct = np.zeros(0, np.uint64)
            while len(hashes := np.fromfile(unsorted, np.uint64, _HASHES_IN_MEMORY)):
                distinct = np.union1d(distinct, hashes[hashes >> np.uint64(64 - bits) == prefix])
            distinct.tofile(merged)
        with (folder / _SEEN).open("wb") as file:
            header = {"descr": "<u8", "fortran_order": False, "shape": (merged.tell() // 8,)}
            np.lib.format.write_array_header_1_0(file, header)
            merged.seek(0)
            shutil.copyfileobj(merged, file)


def read_seen(folder: Path) -> np.ndarray:
    """The sorted hashes that `write_seen` wrote, mapped from disk. Empty if the folder has none."""
    if not (path := folder / _SEEN).is_file():
        return np.zeros(0, np.uint64)
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise LaneError(f"{path} is damaged ({error}). {MAKE_AGAIN}") from None
