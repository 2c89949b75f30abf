"""A student's weights at one update, on the host: keeping them in a checkpoint, and making a model of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lalamo import LanguageModel
from lalamo.modules.normalization import Normalization
from lalamo.utils.surgery import map_nodes_of_type_with_path
from numpy.typing import DTypeLike

from ..formats import NumberFormat
from ..model.layers import LayerPath, linear_layers
from ..model.lazy import LazyArray
from ..model.storage import PendingMatrices
from ..quant.grid import Rounded, zero_point_dtype
from ..quant.packing import Packed, pack, packed_to_lalamo, unpack
from ..runtime.mesh import on_host, put_replicated
from .starts import Starts

# For each block, its packed matrices and its norm scales as they would be saved, by their path from the block's module.
type Snapshot = list[dict[LayerPath, Any]]


def _module_path(snapshot: Snapshot, index: int, path: LayerPath) -> LayerPath:
    """The path from the decoder of the matrix or norm that an entry belongs to."""
    block = (".output_norm",) if index == len(snapshot) - 1 else (".layers", f"[{index}]")
    return (".transformer", *block, *path[:-1])


def _map_matrices(function: Callable[[Any, NumberFormat], object], snapshot: Snapshot, starts: Starts) -> Snapshot:
    def mapped(index: int, path: LayerPath, value: object) -> object:
        start = starts.get(_module_path(snapshot, index, path))
        return function(value, start.format.as_stored) if start else value

    return [{path: mapped(index, path, value) for path, value in block.items()} for index, block in enumerate(snapshot)]


def _unpacked_on_demand(packed: Packed, format: NumberFormat) -> Rounded:
    def field(index: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return LazyArray(shape, np.dtype(dtype), lambda: iter([np.asarray(unpack(packed, format)[index])]))

    groups = packed.scales.shape
    return Rounded(
        field(0, (*groups, format.group_size), np.uint8),
        field(1, groups, np.float32),
        field(2, groups, zero_point_dtype(format)),
    )


def in_checkpoint(snapshot: Snapshot, starts: Starts) -> Snapshot:
    """A checkpoint stores each matrix as a `Rounded`. None is unpacked until it is written."""
    return _map_matrices(_unpacked_on_demand, snapshot, starts)


def from_checkpoint(stored: Snapshot, starts: Starts) -> Snapshot:
    return _map_matrices(pack, stored, starts)


def with_snapshot(model: LanguageModel, snapshot: Snapshot, starts: Starts) -> tuple[LanguageModel, PendingMatrices]:
    """The model with the snapshot's norms, and the snapshot's matrices as `publish_model` takes them."""
    values = {
        _module_path(snapshot, index, path): value
        for index, block in enumerate(snapshot)
        for path, value in block.items()
    }
    matrices = linear_layers(model.decoder)
    pending = {
        path: partial(packed_to_lalamo, values[path], signs, format.as_stored, is_sharded=matrices[path].is_sharded)
        for path, (_, signs, format) in starts.items()
    }

    def trained(path: LayerPath, norm: Normalization) -> Normalization:
        if norm.scales is None or path not in values:
            return norm
        return replace(norm, scales=put_replicated(host, values[path].astype(norm.scales.dtype)))

    with on_host() as host:
        return replace(model, decoder=map_nodes_of_type_with_path(Normalization, trained, model.decoder)), pending
