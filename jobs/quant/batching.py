"""Quantizing all of a model's matrices, in batches of one shape that are spread over the devices.

Each matrix is saved as soon as it is rounded, so that a later attempt can skip it.
"""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import jax
import numpy as np
from safetensors.numpy import load_file

from launcher.lane import Context, LaneError, Rehearsal

from ..formats import NumberFormat
from ..model.layers import LayerPath, Matrices, layer_name, stored_weights
from ..outputs.files import UNFINISHED, save_arrays
from ..runtime.checkpoint import stoppable
from ..runtime.compiled import current_rehearsal
from ..runtime.mesh import on_device
from ..sketch.store import TIED_TABLE, Sketch
from .grid import Rounded
from .packing import Quantized, rotation_signs
from .quantizer import Matrix, Method, quantize_batch, working_bytes
from .rotation import Signs

# On CPU, a batch gains nothing once it outgrows the cache.
# Each operation is small, so a few threads of our own beat XLA's.
_CPU_BATCH_BYTES = 2**28
_CPU_THREADS = 4
# The least damping for an embedding table that is also the head. Its factor describes only its use as the head, and
# error feedback adds to the error of every row that is looked up.
_TIED_DAMPING = 1.0
# One float32 multiplication of the error feedback takes as long as this many operations of a large bfloat16 product.
_ROUNDING_COST = 80

type Formats = Mapping[LayerPath, NumberFormat]


class _Kind(NamedTuple):
    """What matrices must have in common to be rounded in one batch."""

    rows: int
    columns: int
    format: NumberFormat
    is_embedding: bool
    has_factors: tuple[bool, ...]

    @property
    def signs(self) -> Signs:
        return rotation_signs(self.rows, self.columns, hadamard=self.format.hadamard, is_embedding=self.is_embedding)


# One matrix to round: a layer, with the index of an expert if the layer has experts.
type _Member = tuple[LayerPath, tuple[int, ...]]


def _workers() -> list[jax.Device]:
    """One entry for each thread to start: the device that it computes on."""
    devices = jax.local_devices()
    threads = min(_CPU_THREADS, len(os.sched_getaffinity(0))) if devices[0].platform == "cpu" else 0
    return [devices[index % len(devices)] for index in range(max(threads, len(devices)))]


def batch_size_for(matrices: int, matrix_bytes: int, limit: int | None = None, memory_bytes: int | None = None) -> int:
    """A size that splits `matrices` evenly, fits in half a device's memory, and gives every device a batch.

    Each matrix takes `matrix_bytes` while it is rounded. A `limit` replaces the bound that comes from memory.
    """
    if rehearsal := current_rehearsal():
        devices = rehearsal.devices
    else:
        first, *_ = devices = jax.local_devices()
        memory_bytes = None if first.platform == "cpu" else memory_bytes or first.memory_stats().get("bytes_limit")
    room = memory_bytes // 2 if memory_bytes else _CPU_BATCH_BYTES
    limit = limit or max(1, room // matrix_bytes)
    return math.ceil(matrices / max(math.ceil(matrices / limit), len(devices)))


def _batches(
    matrices: Matrices, formats: Formats, sketch: Sketch, batch_size: int | None, context: Context
) -> list[tuple[_Kind, list[_Member], int]]:
    """The kind, members and padded size of each batch. The largest matrices come first."""
    kinds: dict[_Kind, list[_Member]] = defaultdict(list)
    for path, format in formats.items():
        *experts, rows, columns = matrices[path].shape
        has_factors = tuple(side is not None for side in sketch.get(path, ()))
        kind = _Kind(rows, columns, format, path[0] == ".embedding", has_factors)
        kinds[kind] += [(path, expert) for expert in np.ndindex(*experts)]
    batches = []
    for kind, members in sorted(kinds.items(), key=lambda item: -item[0].rows * item[0].columns):
        matrix_bytes = working_bytes(kind.rows, kind.columns, has_output_factor=any(kind.has_factors[1:]))
        size = batch_size_for(len(members), matrix_bytes, batch_size, context.memory_bytes)
        batches += [(kind, members[first : first + size], size) for first in range(0, len(members), size)]
    return batches


def _matrix(matrices: Matrices, sketch: Sketch, member: _Member) -> Matrix:
    path, expert = member
    factors = jax.tree.map(lambda side: side[expert], sketch.get(path))
    return Matrix(layer_name(path), stored_weights(matrices[path])[expert], factors)


def require_finite(name: str, weights: np.ndarray) -> None:
    if not np.isfinite(weights).all():
        raise LaneError(f"{name} has weights that are not finite. Check the model.")


def load_rounded(file: Path) -> Rounded:
    arrays = load_file(file)
    return Rounded._make(arrays[name] for name in Rounded._fields)


def stack_experts(parts: Sequence[Rounded], experts: Sequence[int]) -> Rounded:
    """Joins one result for each expert into the layer's matrix. A layer without experts has a single part."""
    return Rounded._make(np.stack(arrays).reshape(*experts, *arrays[0].shape) for arrays in zip(*parts, strict=True))


def rounding_flops(rows: int, columns: int, has_factors: Sequence[bool]) -> float:
    """An estimate of the time to round a matrix, in bfloat16 operations. `has_factors` is (input, output)."""
    sides = sum(size for size, has in zip((columns, rows), has_factors, strict=False) if has)
    return _ROUNDING_COST * rows * columns * sides


def rehearse_rounding(
    matrices: Matrices, formats: Formats, sketch: Sketch, method: Method, batch_size: int | None, rehearsal: Rehearsal
) -> None:
    """What `quantize_matrices` does on the devices, for one batch of each kind."""
    batches = _batches(matrices, formats, sketch, batch_size, rehearsal.context)
    for kind, members, _ in batches:
        rehearsal.needs(flops=len(members) * rounding_flops(kind.rows, kind.columns, kind.has_factors))
    for kind, (member, size) in {kind: (members[0], size) for kind, members, size in batches}.items():
        batch, signs = [_matrix(matrices, sketch, member)] * min(2, size), kind.signs
        with on_device(rehearsal.devices[0]):
            quantize_batch(batch, size, signs, kind.format, method, print)


def quantize_matrices(
    matrices: Matrices, formats: Formats, sketch: Sketch, method: Method, batch_size: int | None, context: Context
) -> dict[LayerPath, Quantized]:
    """Quantizes each matrix that `formats` names. Those that the sketch does not cover are rounded to nearest."""
    batches = _batches(matrices, formats, sketch, batch_size, context)
    folder = context.output / UNFINISHED
    devices = _workers()
    idle: SimpleQueue[jax.Device] = SimpleQueue()
    for device in devices:
        idle.put(device)

    def file_of(member: _Member) -> Path:
        return folder / ".".join([layer_name(member[0]), *map(str, member[1]), "safetensors"])

    def matrix_of(member: _Member) -> Matrix:
        matrix = _matrix(matrices, sketch, member)
        require_finite(matrix.name, matrix.weights)
        return matrix

    def work(kind: _Kind, members: list[_Member], size: int) -> int:
        # An attempt with another batch size may have rounded part of this batch.
        if waiting := [member for member in members if not file_of(member).exists()]:
            is_tied = members[0][0] == TIED_TABLE
            batch_method = replace(method, damping=max(method.damping, _TIED_DAMPING)) if is_tied else method
            batch, signs, device = list(map(matrix_of, waiting)), kind.signs, idle.get()
            try:
                with on_device(device):
                    results = quantize_batch(batch, size, signs, kind.format, batch_method, context.warn)
            finally:
                idle.put(device)
            for member, rounded in zip(waiting, results, strict=True):
                save_arrays(file_of(member), rounded._asdict())
        return len(members) * kind.rows * kind.columns

    done, total = 0, sum(len(members) * kind.rows * kind.columns for kind, members, _ in batches)
    context.progress("rounding", done, total)
    with stoppable(context) as stop_if_requested, ThreadPoolExecutor(len(devices)) as pool:
        # An error, or leaving the loop, cancels the batches that have not begun.
        for weights in pool.map(lambda batch: work(*batch), batches):
            context.progress("rounding", done := done + weights, total)
            stop_if_requested()

    def joined(path: LayerPath) -> Rounded:
        experts = matrices[path].shape[:-2]
        return stack_experts([load_rounded(file_of((path, expert))) for expert in np.ndindex(*experts)], experts)

    kinds = {path: kind for kind, members, _ in batches for path, _ in members}
    return {path: Quantized(joined(path), kind.signs, kind.format) for path, kind in kinds.items()}
