"""Keeping device arrays on disk until they are needed again."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from launcher.lane import scratch_folder

from .compiled import current_rehearsal, placeholder_array
from .mesh import put, to_host


class Spill[Tree]:
    """A list of array trees that lives on disk. The file has no name, so a killed task leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._file = None if current_rehearsal() else tempfile.TemporaryFile(dir=scratch_folder(folder))  # noqa: SIM115
        if self._file:
            weakref.finalize(self, self._file.close)
        self._layouts: list[tuple[jax.tree_util.PyTreeDef, list[jax.ShapeDtypeStruct]]] = []

    def append(self, tree: Tree) -> None:
        leaves, structure = jax.tree.flatten(tree)
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves]
        self._layouts.append((structure, shapes))
        if self._file:
            self._file.seek(0, os.SEEK_END)
            for array in to_host(leaves):
                self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def __iter__(self) -> Iterator[Tree]:
        if self._file:
            self._file.seek(0)
        for structure, shapes in self._layouts:
            yield jax.tree.unflatten(structure, [put(self._read(like), like.sharding) for like in shapes])

    def _read(self, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if self._file is None:
            return placeholder_array(like.shape, like.dtype)
        array = np.empty(like.shape, like.dtype)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
