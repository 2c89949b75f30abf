"""Arrays of the devices, kept on disk until they are read again."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .mesh import put, to_host
from .steps import current_rehearsal, hollow


class Spill:
    """A list of trees. Its file has no name, so a killed task leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._file = None if current_rehearsal() else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        if self._file:
            weakref.finalize(self, self._file.close)
        self._layouts: list[tuple[Any, list[tuple[tuple[int, ...], Any, Any]]]] = []

    def append(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        self._layouts.append((structure, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves]))
        if self._file:
            self._file.seek(0, os.SEEK_END)
            for array in to_host(leaves):
                self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def __iter__(self) -> Iterator[Any]:
        if self._file:
            self._file.seek(0)
        for structure, leaves in self._layouts:
            yield jax.tree.unflatten(structure, [put(self._read(*layout), sharding) for *layout, sharding in leaves])

    def _read(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if self._file is None:
            return hollow(shape, dtype)
        array = np.empty(shape, dtype)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
