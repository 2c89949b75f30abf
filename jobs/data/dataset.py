"""A `qad.dataset` output: dataset.json, and shard files that hold token ids with the teacher's targets."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

from launcher.lane import LaneError

from ..inputs.data import DATASET_RECORD
from ..model.sequences import Sequences, placeholder_sequences
from ..model.targets import Targets
from ..outputs.files import save_arrays
from ..outputs.provenance import JsonObject, read_versioned
from ..runtime.compiled import placeholder_array

FORMAT = 1

type RowNumbers = range | np.ndarray

_SEQUENCE_KEYS = ("tokens", "lengths", "starts", "sources")


def shard_path(folder: Path, first_sample: int) -> Path:
    return folder / f"shard-{first_sample:09d}.safetensors"


def shard_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))


def write_shard(path: Path, sequences: Sequences, targets: Targets) -> None:
    save_arrays(path, vars(sequences) | targets._asdict())


def _describe(path: Path) -> JsonObject:
    with safe_open(path, "numpy") as file:
        lengths = file.get_tensor("lengths")
    return {"file": path.name, "samples": len(lengths), "tokens": int(lengths.sum())}


def written_rows(folder: Path) -> int:
    """How many rows an earlier attempt has already written."""
    return sum(_describe(path)["samples"] for path in shard_paths(folder))


def write_record(folder: Path, vocabulary: str) -> None:
    record = {"format": FORMAT, "vocabulary": vocabulary, "shards": list(map(_describe, shard_paths(folder)))}
    (folder / DATASET_RECORD).write_text(json.dumps(record, indent=2))


class Dataset:
    """Reads rows from the shard files on demand."""

    def __init__(self, folder: Path, vocabulary: str | None = None, key: str = "data") -> None:
        """Checks the tokenizer's digest against `vocabulary`, if given. Errors are blamed on the setting `key`."""
        if not (folder / DATASET_RECORD).is_file():
            raise LaneError(f"{folder} holds no {DATASET_RECORD}. Give the output of a qad.dataset step.", key=key)
        record = read_versioned(folder / DATASET_RECORD, FORMAT)
        self.vocabulary: str = record["vocabulary"]
        if vocabulary not in (None, self.vocabulary):
            raise LaneError(f"{folder} was made with another tokenizer. Make it again with this model.", key=key)
        self.files = [folder / shard["file"] for shard in record["shards"]]
        self._offsets = np.cumsum([0, *(shard["samples"] for shard in record["shards"])])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def sequences(self, rows: RowNumbers) -> Sequences:
        return Sequences(*self._read(rows, _SEQUENCE_KEYS))

    def targets(self, rows: RowNumbers) -> Targets:
        return Targets(*self._read(rows, Targets._fields))

    def _read(self, rows: RowNumbers, keys: tuple[str, ...]) -> list[np.ndarray]:
        by_row = []
        for row in rows:
            shard = np.searchsorted(self._offsets, row, side="right") - 1
            index = int(row - self._offsets[shard])
            with safe_open(self.files[shard], "numpy") as file:
                by_row.append([file.get_slice(key)[index : index + 1] for key in keys])
        return [np.concatenate(column) for column in zip(*by_row, strict=True)]


class PlaceholderDataset(Dataset):
    """Stands in for a data set in a rehearsal. Any rows can be read, and they take no memory."""

    def __init__(self, tokens: int, top_k: int) -> None:
        self.tokens, self.top_k = tokens, top_k

    def sequences(self, rows: RowNumbers) -> Sequences:
        return placeholder_sequences(len(rows), self.tokens)

    def targets(self, rows: RowNumbers) -> Targets:
        shape = len(rows), self.tokens, self.top_k
        log_probs = placeholder_array(shape, np.float32)
        return Targets(placeholder_array(shape, np.int32), log_probs, log_probs[..., 0])


# A data set, and the rows of it that serve one purpose, such as training or validation.
type Split = tuple[Dataset, range]
