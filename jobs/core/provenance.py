"""What an output was made from, and fingerprints of the text behind it, by which `eval` detects overlap."""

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

from ..inputs import PACKAGES
from .sequences import Sequences

FORMAT = 1

_RECORD = "provenance.json"
_SEEN = "seen.npy"
_SPAN_TOKENS = 16
# Keeping the spans whose hash is a multiple of this keeps the same ones in any text, wherever it was cut.
_SPAN_STRIDE = 4
_OVERLAP_SHARE = 0.25
_HASHES_IN_MEMORY = 2**22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def write_provenance(folder: Path, lane: str, settings: Any, *, sources: Iterable[Path], **facts: Any) -> None:
    """`sources` are the folders this output was made from. Their records nest in its own."""
    record = {
        "format": FORMAT,
        "lane": lane,
        "settings": asdict(settings),
        "versions": {name: version(name) for name in PACKAGES},
        **facts,
        "sources": [found for source in sources if (found := read_provenance(source))],
    }
    (folder / _RECORD).write_text(json.dumps(record, indent=2, default=str))


def read_provenance(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / _RECORD, FORMAT) if (folder / _RECORD).is_file() else None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    if record["format"] > newest:
        raise LaneError(f"{path} has format {record['format']}, and this release reads up to {newest}. Upgrade launch.")
    return record


def write_seen(folder: Path, fingerprints: Iterable[np.ndarray]) -> None:
    """Sorts on disk, one range of values at a time. Hashes are spread evenly, so the ranges are of like size."""
    with tempfile.TemporaryFile(dir=folder) as unsorted, tempfile.TemporaryFile(dir=folder) as merged:
        for hashes in fingerprints:
            hashes.tofile(unsorted)
        bits = (unsorted.tell() // 8 // _HASHES_IN_MEMORY).bit_length()
        for leading in range(2**bits):
            unsorted.seek(0)
            found = np.zeros(0, np.uint64)
            while len(hashes := np.fromfile(unsorted, np.uint64, _HASHES_IN_MEMORY)):
                found = np.union1d(found, hashes[hashes >> np.uint64(64 - bits) == leading])
            found.tofile(merged)
        with (folder / _SEEN).open("wb") as file:
            header: Any = {"descr": "<u8", "fortran_order": False, "shape": (merged.tell() // 8,)}
            np.lib.format.write_array_header_1_0(file, header)
            merged.seek(0)
            shutil.copyfileobj(merged, file)


def read_seen(folder: Path) -> np.ndarray:
    return np.load(folder / _SEEN, mmap_mode="r") if (folder / _SEEN).is_file() else np.zeros(0, np.uint64)


def fingerprint(sequences: Sequences) -> np.ndarray:
    return np.unique(np.concatenate([np.append(spans, whole) for whole, spans in _row_fingerprints(sequences)]))


def overlapping_rows(sequences: Sequences, seen: np.ndarray) -> list[int]:
    """Rows whose prompt was seen, or a good share of whose text. Unrelated texts do share a stock phrase or two."""

    def were_seen(hashes: np.ndarray) -> np.ndarray:
        return seen[np.minimum(np.searchsorted(seen, hashes), len(seen) - 1)] == hashes

    return [
        row
        for row, (whole, spans) in enumerate(_row_fingerprints(sequences))
        if len(seen) and (were_seen(whole).all() or were_seen(spans).sum() >= max(2, _OVERLAP_SHARE * len(spans)))
    ]


def _row_fingerprints(sequences: Sequences) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    for tokens, length, start in zip(sequences.tokens, sequences.lengths, sequences.starts, strict=True):
        # Every chat opens with the same template, so a prompt is hashed whole, and spans come from the answer.
        whole = _hash_spans(tokens[: start if start > 1 else length], start if start > 1 else length)
        spans = _hash_spans(tokens[start:length], _SPAN_TOKENS)
        yield whole, spans[(spans >> np.uint64(32)) % _SPAN_STRIDE == 0]


def _hash_spans(tokens: np.ndarray, span: int) -> np.ndarray:
    if len(tokens) < span:
        return np.zeros(0, np.uint64)
    windows = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64) + np.uint64(1), span)
    return windows @ np.cumprod(np.full(span, _MULTIPLIER))
