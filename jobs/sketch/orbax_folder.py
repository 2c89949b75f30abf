"""An orbax checkpoint of a list of records, written and read one array at a time, which orbax itself cannot do.

We write orbax's plainest layout: a zarr array of one uncompressed chunk for each field, which can be mapped from disk.
Sketches of format 1 are in its default layout, a compressed OCDBT database, and are read through TensorStore.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from ..runtime.compiled import placeholder_array

# A record's place in the list, and the name of one of its fields.
type Key = tuple[int, str]

# What reading raises if a file is missing, cut short or overwritten.
DAMAGE = (OSError, ValueError, KeyError, TypeError)

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_LIST_INDEX, _FIELD_NAME = 1, 2


def _name(key: Key) -> str:
    return f"{key[0]}.{key[1]}"


def _tree_key(key: Key) -> str:
    return str((str(key[0]), key[1]))


def _chunk(folder: Path, key: Key, axes: int) -> Path:
    return folder / _name(key) / ".".join("0" * axes)


def has_array(folder: Path, key: Key) -> bool:
    return (folder / _name(key) / ".zarray").exists()


def write_array(folder: Path, key: Key, array: np.ndarray) -> None:
    """Its description is written last, so `has_array` holds only for an array that is whole."""
    chunk = _chunk(folder, key, array.ndim)
    chunk.parent.mkdir(parents=True, exist_ok=True)
    chunk.with_name(".zarray").unlink(missing_ok=True)
    chunk.write_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    dtype = array.dtype.name if array.dtype.name == "bfloat16" else array.dtype.str
    description = {"zarr_format": 2, "shape": array.shape, "chunks": array.shape, "dtype": dtype, "order": "C"}
    partial = chunk.with_name("partial")
    partial.write_text(json.dumps(description | dict.fromkeys(("compressor", "fill_value", "filters"))))
    partial.replace(chunk.with_name(".zarray"))


def write_index(folder: Path, keys: Sequence[Key], custom_metadata: Mapping[str, object]) -> None:
    """Lists the checkpoint's fields. One whose array has not been written is None."""

    def described(key: Key) -> object:
        is_array = has_array(folder, key)
        return {
            "key_metadata": [{"key": str(key[0]), "key_type": _LIST_INDEX}, {"key": key[1], "key_type": _FIELD_NAME}],
            "value_metadata": {"value_type": "np.ndarray" if is_array else "None", "skip_deserialize": not is_array},
        }

    tree = {"tree_metadata": {_tree_key(key): described(key) for key in keys}, "use_ocdbt": False, "use_zarr3": False}
    (folder / "_METADATA").write_text(json.dumps(tree))
    checkpoint = {"item_handlers": _HANDLER, "custom_metadata": custom_metadata}
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps(checkpoint))


class Reader:
    """Its methods raise one of `DAMAGE` if the folder is not whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._tree = json.loads((folder / "_METADATA").read_bytes())
        self.custom_metadata = json.loads((folder / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]

    def outline(self, key: Key) -> np.ndarray | None:
        """A placeholder for the field's array."""
        array = self._open(key)
        return (
            None if array is None else placeholder_array(array.shape, getattr(array.dtype, "numpy_dtype", array.dtype))
        )

    def read(self, key: Key) -> np.ndarray | None:
        array = self._open(key)
        return None if array is None else np.asarray(array)

    def _open(self, key: Key) -> Any:
        if self._tree["tree_metadata"][_tree_key(key)]["value_metadata"]["skip_deserialize"]:
            return None
        if self._tree["use_ocdbt"]:
            database = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{self._folder}/"}, "path": _name(key)}
            spec = {"driver": "zarr", "kvstore": database, "fill_missing_data_reads": False}
            return tensorstore.open(spec, read=True).result()
        description = json.loads((self._folder / _name(key) / ".zarray").read_bytes())
        shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
        chunk = _chunk(self._folder, key, len(shape))
        if chunk.stat().st_size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{chunk} does not hold an array of shape {shape}")
        return np.memmap(chunk, dtype, "r", shape=shape)
