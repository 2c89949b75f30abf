"""QAD data on disk: a record, and shards of token ids with the teacher's targets beside them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from launcher.lane import LaneError

from ..inputs.data import DATASET_RECORD
from .files import save_arrays
from .provenance import read_versioned
from .sequences import Sequences
from .teacher import Targets

FORMAT = 1

_SEQUENCE_KEYS = ("tokens", "lengths", "starts", "sources")


def shard_path(folder: Path, first_sample: int) -> Path:
    return folder / f"shard-{first_sample:09d}.safetensors"


def shard_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))


def write_shard(path: Path, sequences: Sequences, targets: Targets) -> None:
    save_arrays(path, vars(sequences) | targets._asdict())


def _describe(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as file:
        lengths = file.get_tensor("lengths")
    return {"file": path.name, "samples": len(lengths), "tokens": int(lengths.sum())}


def written_rows(folder: Path) -> int:
    return sum(_describe(path)["samples"] for path in shard_paths(folder))


def write_record(folder: Path, vocabulary: str) -> None:
    record = {"format": FORMAT, "vocabulary": vocabulary, "shards": list(map(_describe, shard_paths(folder)))}
    (folder / DATASET_RECORD).write_text(json.dumps(record, indent=2))


class Dataset:
    """Reads rows from the shards as they are asked for."""

    def __init__(self, folder: Path, vocabulary: str | None = None, key: str = "data") -> None:
        if not (folder / DATASET_RECORD).is_file():
            raise LaneError(f"{folder} holds no {DATASET_RECORD}. Give the output of a qad.dataset step.", key=key)
        record = read_versioned(folder / DATASET_RECORD, FORMAT)
        self.vocabulary: str = record["vocabulary"]
        if vocabulary not in (None, self.vocabulary):
            raise LaneError(f"{folder} was made with another tokenizer. Make it again with this model.", key=key)
        self._files = [folder / shard["file"] for shard in record["shards"]]
        self._offsets = np.cumsum([0, *(shard["samples"] for shard in record["shards"])])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def sequences(self, rows: range | np.ndarray) -> Sequences:
        return Sequences(*self._read(rows, _SEQUENCE_KEYS))

    def targets(self, rows: range | np.ndarray) -> Targets:
        return Targets(*self._read(rows, Targets._fields))

    def _read(self, rows: range | np.ndarray, keys: tuple[str, ...]) -> list[np.ndarray]:
        read = []
        for row in rows:
            shard = np.searchsorted(self._offsets, row, side="right") - 1
            index = int(row - self._offsets[shard])
            with safe_open(self._files[shard], "numpy") as file:
                read.append([file.get_slice(key)[index : index + 1] for key in keys])
        return [np.concatenate(column) for column in zip(*read, strict=True)]
