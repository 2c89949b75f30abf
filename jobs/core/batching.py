"""Quantizing a model's matrices in batches of one shape, spread over the devices, and kept as they are finished."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import numpy as np
from safetensors.numpy import load_file

from launcher.lane import Context, LaneError, Rehearsal

from ..inputs.formats import Format
from .checkpoint import stopping
from .files import UNFINISHED, save_arrays
from .forward import LayerPath
from .grid import Grid, Rounded
from .mesh import on_device
from .model import layer_name, stored_weights
from .packing import Quantized, grid_of, rotation_signs
from .quantizer import Matrix, Method, quantize_batch, working_bytes
from .rotation import Signs
from .sketch_store import TIED_TABLE, Sketch
from .steps import current_rehearsal

# On CPU a batch gains nothing once it has left the cache, and a few threads beat XLA's own, as each step is small.
_CPU_BATCH_BYTES = 2**28
_CPU_THREADS = 4
# A tied table's factor speaks only for the head, and feedback adds to the error of each row that is looked up.
_TIED_DAMPING = 1.0
# Of one float32 product of the feedback, in operations of a large bfloat16 one that take as long.
_ROUNDING_COST = 80


class _Kind(NamedTuple):
    rows: int
    columns: int
    stored: Format
    is_embedding: bool
    has_factors: tuple[bool, ...]

    @property
    def grid(self) -> Grid:
        return grid_of(self.stored)

    @property
    def signs(self) -> Signs:
        return rotation_signs(self.rows, self.columns, hadamard=self.stored.hadamard, is_embedding=self.is_embedding)


# A layer, and the index of an expert in it if it has any.
type _Member = tuple[LayerPath, tuple[int, ...]]


def _workers() -> list[jax.Device]:
    """A device for each thread."""
    devices = jax.local_devices()
    threads = min(_CPU_THREADS, len(os.sched_getaffinity(0))) if devices[0].platform == "cpu" else 0
    return [devices[index % len(devices)] for index in range(max(threads, len(devices)))]


def batch_size_for(
    matrices: int,
    rows: int,
    columns: int,
    *,
    has_output_factor: bool,
    most: int | None = None,
    memory_bytes: int | None = None,
) -> int:
    """For batches of like size that fit in half a device's memory, and are enough to give each device one."""
    if rehearsal := current_rehearsal():
        devices = rehearsal.devices
    else:
        first, *_ = devices = jax.local_devices()
        memory_bytes = None if first.platform == "cpu" else memory_bytes or first.memory_stats().get("bytes_limit")
    room = memory_bytes // 2 if memory_bytes else _CPU_BATCH_BYTES
    most = most or max(1, room // working_bytes(rows, columns, has_output_factor=has_output_factor))
    return math.ceil(matrices / max(math.ceil(matrices / most), len(devices)))


def _batches(
    matrices: Mapping[LayerPath, Any],
    formats: Mapping[LayerPath, Format],
    sketch: Sketch,
    batch_size: int | None,
    context: Context,
) -> list[tuple[_Kind, list[_Member], int]]:
    """The largest matrices first, each batch with the size that it is filled to."""
    kinds: dict[_Kind, list[_Member]] = defaultdict(list)
    for path, stored in formats.items():
        *experts, rows, columns = matrices[path].shape
        has_factors = tuple(side is not None for side in sketch.get(path, ()))
        kind = _Kind(rows, columns, stored, path[0] == ".embedding", has_factors)
        kinds[kind] += [(path, expert) for expert in np.ndindex(*experts)]
    batches = []
    for kind, members in sorted(kinds.items(), key=lambda item: -item[0].rows * item[0].columns):
        size = batch_size_for(
            len(members),
            *kind[:2],
            has_output_factor=any(kind.has_factors[1:]),
            most=batch_size,
            memory_bytes=context.memory_bytes,
        )
        batches += [(kind, members[first : first + size], size) for first in range(0, len(members), size)]
    return batches


def _matrix(matrices: Mapping[LayerPath, Any], sketch: Sketch, member: _Member) -> Matrix:
    path, expert = member
    factors = jax.tree.map(lambda side: side[expert], sketch.get(path))
    return Matrix(layer_name(path), stored_weights(matrices[path])[expert], factors)


def require_finite(name: str, weights: np.ndarray) -> None:
    if not np.isfinite(weights).all():
        raise LaneError(f"{name} has weights that are not finite. Check the model.")


def load_rounded(file: Path) -> Rounded:
    arrays: Any = load_file(file)
    return Rounded(**arrays)


def stacked(parts: Sequence[Rounded], experts: Sequence[int]) -> Rounded:
    """A layer's matrix from one for each of its experts, or from its only one."""
    stacks: Any = (np.stack(arrays).reshape(*experts, *arrays[0].shape) for arrays in zip(*parts, strict=True))
    return Rounded(*stacks)


def rounding_flops(rows: int, columns: int, has_factors: Sequence[bool]) -> float:
    sides = sum(size for size, has in zip((columns, rows), has_factors, strict=False) if has)
    return _ROUNDING_COST * rows * columns * sides


def rehearse_rounding(
    matrices: Mapping[LayerPath, Any],
    formats: Mapping[LayerPath, Format],
    sketch: Sketch,
    method: Method,
    batch_size: int | None,
    rehearsal: Rehearsal,
) -> None:
    batches = _batches(matrices, formats, sketch, batch_size, rehearsal.context)
    for kind, members, _ in batches:
        rehearsal.needs(flops=len(members) * rounding_flops(kind.rows, kind.columns, kind.has_factors))
    for kind, (member, size) in {kind: (members[0], size) for kind, members, size in batches}.items():
        given, signs = [_matrix(matrices, sketch, member)] * min(2, size), kind.signs
        with on_device(rehearsal.devices[0]):
            quantize_batch(given, size, signs, kind.grid, method, print)


def quantize_matrices(
    matrices: Mapping[LayerPath, Any],
    formats: Mapping[LayerPath, Format],
    sketch: Sketch,
    method: Method,
    batch_size: int | None,
    context: Context,
) -> dict[LayerPath, Quantized]:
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
        if not all(file_of(member).exists() for member in members):
            is_tied = members[0][0] == TIED_TABLE
            its = replace(method, damping=max(method.damping, _TIED_DAMPING)) if is_tied else method
            given, signs, device = list(map(matrix_of, members)), kind.signs, idle.get()
            try:
                with on_device(device):
                    results = quantize_batch(given, size, signs, kind.grid, its, context.warn)
            finally:
                idle.put(device)
            for member, rounded in zip(members, results, strict=True):
                save_arrays(file_of(member), rounded._asdict())
        return len(members) * kind.rows * kind.columns

    done, total = 0, sum(len(members) * kind.rows * kind.columns for kind, members, _ in batches)
    context.progress("rounding", done, total)
    with stopping(context) as stop_if_told, ThreadPoolExecutor(len(devices)) as pool:
        # An error, or leaving the loop, cancels the batches that have not begun.
        for weights in pool.map(lambda batch: work(*batch), batches):
            context.progress("rounding", done := done + weights, total)
            stop_if_told()

    def joined(path: LayerPath) -> Rounded:
        experts = matrices[path].shape[:-2]
        return stacked([load_rounded(file_of((path, expert))) for expert in np.ndindex(*experts)], experts)

    of_path = {path: kind for kind, members, _ in batches for path, _ in members}
    return {path: Quantized(joined(path), kind.signs, kind.grid) for path, kind in of_path.items()}
