"""Keeping device arrays until they are needed again, on the devices or on disk."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from launcher.lane import scratch_folder

from .compiled import current_rehearsal, placeholder_array
from .mesh import put, to_host
from .overlap import WriteBehind, read_ahead


class _Stored(NamedTuple):
    """Where an array is in the file."""

    like: jax.ShapeDtypeStruct
    # The offset of each of this node's devices' shards. Devices that hold the same shard share one copy.
    offsets: dict[jax.Device, int]


type _Layout = tuple[jax.tree_util.PyTreeDef, list[_Stored]]


class Spill[Tree]:
    """A list of array trees, which can be iterated any number of times. Do not donate what goes in or comes out.

    With `on_devices` the arrays stay where they are. Otherwise each node writes its own shards to a file, and a thread
    writes one item behind and reads one ahead. The file has no name, so a killed task leaves nothing behind.
    """

    def __init__(self, folder: Path, on_devices: bool = False) -> None:
        self._on_devices = on_devices
        has_file = not (on_devices or current_rehearsal())
        self._file = tempfile.TemporaryFile(dir=scratch_folder(folder)) if has_file else None  # noqa: SIM115
        if self._file:
            weakref.finalize(self, self._file.close)
        self._writer = WriteBehind()
        # Trees on the devices, or the layouts of those in the file.
        self._items: list[Any] = []

    def __len__(self) -> int:
        return len(self._items)

    def append(self, tree: Tree) -> None:
        if self._on_devices:
            self._items.append(tree)
            return
        arrays, structure = jax.tree.flatten(tree)
        stored = [_Stored(jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding), {}) for each in arrays]
        self._writer.start(self._write, list(zip(arrays, stored, strict=True)))
        self._items.append((structure, stored))

    def __iter__(self) -> Iterator[Tree]:
        return self._trees(iter(list(self._items)))

    def drain(self) -> Iterator[Tree]:
        """Iterates for the last time, and lets go of each item in turn, so that its successor can have its memory."""
        return self._trees(self._items.pop(0) for _ in range(len(self)))

    def _trees(self, items: Iterator[Any]) -> Iterator[Tree]:
        self._writer.wait()
        return items if self._on_devices else read_ahead(self._read, items)

    def _write(self, arrays: list[tuple[jax.Array, _Stored]]) -> None:
        if self._file is None:
            return
        for array, stored in arrays:
            written: dict[str, int] = {}
            for shard in array.addressable_shards:
                if (part := str(shard.index)) not in written:
                    written[part] = self._file.tell()
                    self._file.write(np.ascontiguousarray(to_host(shard.data)).reshape(-1).view(np.uint8).data)
                stored.offsets[shard.device] = written[part]
        self._file.flush()

    def _read(self, layout: _Layout) -> Tree:
        structure, stored = layout
        return cast(Tree, jax.tree.unflatten(structure, [self._read_array(*each) for each in stored]))

    def _read_array(self, like: jax.ShapeDtypeStruct, offsets: dict[jax.Device, int]) -> jax.Array:
        if self._file is None:
            return put(placeholder_array(like.shape, like.dtype), like.sharding)
        parts = {offset: np.empty(like.sharding.shard_shape(like.shape), like.dtype) for offset in offsets.values()}
        for offset, part in parts.items():
            unread = part.reshape(-1).view(np.uint8).data
            # One call reads at most 2 GiB.
            while len(unread):
                if not (count := os.preadv(self._file.fileno(), [unread], offset + part.nbytes - len(unread))):
                    raise OSError("the file of spilled arrays is shorter than what was written to it")
                unread = unread[count:]
        shards = [jax.device_put(parts[offset], device) for device, offset in offsets.items()]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
