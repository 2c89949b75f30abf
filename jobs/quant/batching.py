"""Quantizing all of a model's matrices, in batches of one shape that are spread over the devices.

Each matrix is saved as soon as it is rounded, so that a later attempt can skip it.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle, islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from launcher.lane import Context, phase

from ..formats import NumberFormat
from ..joined import JoinedFormat, MatrixFormat, Part, grids_by_part
from ..model.layers import AnyMatrix, LayerPath, Matrices, layer_name, layout_of, stored_weights
from ..outputs.files import UNFINISHED
from ..runtime.compiled import current_rehearsal, placeholder_array
from ..runtime.mesh import is_cpu, local_devices, on_device, put, to_host
from ..runtime.overlap import WriteBehind
from ..sketch.blocks import block_count
from ..sketch.fisher import Factors
from ..sketch.store import TIED_TABLE, Sketch, outline_of
from .grid import Rounded
from .matrix_files import load_packed, load_prediction, save_packed
from .packing import Packed, pack_on_device, packed_to_lalamo, rotation_signs
from .parts import blocks_of_part, join_packed, take_part
from .quantizer import Matrix, Method, round_on_device, working_bytes
from .quantizer import require_finite as require_finite
from .rotation import Signs

# On CPU, a batch gains nothing once it outgrows the cache.
# Each operation is small, so a few threads of our own beat XLA's.
_CPU_BATCH_BYTES = 2**24
_CPU_THREADS = 4
# The least damping for an embedding table that is also the head. Its factor describes only its use as the head, and
# error feedback adds to the error of every row that is looked up.
_TIED_DAMPING = 1.0
# One float32 multiplication of the error feedback takes as long as this many operations of a large bfloat16 product.
_ROUNDING_COST = 80

type Formats = Mapping[LayerPath, MatrixFormat]


class _Kind(NamedTuple):
    """What matrices must have in common to be rounded in one batch."""

    rows: int
    columns: int
    format: NumberFormat
    is_embedding: bool
    # The number of blocks in the input factor and in the output factor. Zero stands for no factor.
    blocks: tuple[int, int]

    @property
    def working_bytes(self) -> int:
        blocks = self.blocks[1]
        return working_bytes(self.rows, self.columns, has_output_factor=blocks > 0, blocks=max(1, blocks))

    @property
    def signs(self) -> Signs:
        return rotation_signs(self.rows, self.columns, hadamard=self.format.hadamard, is_embedding=self.is_embedding)


class _Member(NamedTuple):
    """One matrix to round: a layer's, or that of one of its experts, or a part that has a format of its own."""

    path: LayerPath
    expert: tuple[int, ...]
    part: Part | None


# A rounded matrix, with the KL that it is predicted to add to a sequence if it had factors.
type _Result = tuple[Packed, float | None]


def batch_size_for(matrices: int, matrix_bytes: int, limit: int | None = None, memory_bytes: int | None = None) -> int:
    """A size that splits `matrices` evenly, fits in half a device's memory, and gives every device a batch.

    Each matrix takes `matrix_bytes` while it is rounded. A `limit` replaces the bound that comes from memory.
    """
    first, *_ = devices = local_devices()
    if is_cpu(first):
        memory_bytes = None
    elif not current_rehearsal():
        memory_bytes = memory_bytes or first.memory_stats().get("bytes_limit")
    room = memory_bytes // 2 if memory_bytes else _CPU_BATCH_BYTES
    limit = limit or max(1, room // matrix_bytes)
    return math.ceil(matrices / max(math.ceil(matrices / limit), len(devices)))


def stack_experts[Arrays: (Rounded, Packed)](parts: Sequence[Arrays], experts: Sequence[int]) -> Arrays:
    """Joins one result for each expert into the layer's matrix. A layer without experts has a single part."""
    if not experts:
        return parts[0]
    return cast(Arrays, jax.tree.map(lambda *arrays: np.stack(arrays).reshape(*experts, *arrays[0].shape), *parts))


def rounding_flops(rows: int, columns: int, blocks: Sequence[int]) -> float:
    """An estimate of the time to round a matrix, in bfloat16 operations.

    `blocks` has the number of blocks in the input factor and in the output factor, with zero for no factor.
    """
    sides = sum(size / count for size, count in zip((columns, rows), blocks, strict=False) if count)
    return _ROUNDING_COST * rows * columns * sides


class _OnDemand(Sequence[Matrix]):
    """A batch whose matrices are read only when their turn comes."""

    def __init__(self, read: Callable[[_Member], Matrix], members: Sequence[_Member]) -> None:
        self._read, self._members = read, members

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._members[index])

    def __iter__(self) -> Iterator[Matrix]:
        return map(self._read, self._members)

    def __len__(self) -> int:
        return len(self._members)


class Rounder:
    """Quantizes the matrices that `formats` names, all together or some at a time, and keeps the results on disk."""

    def __init__(
        self, matrices: Matrices, formats: Formats, method: Method, batch_size: int | None, context: Context
    ) -> None:
        """Without a `batch_size`, a batch takes half of the context's `memory_bytes`."""
        self._matrices, self._formats, self._method = matrices, formats, method
        self._batch_size, self._context = batch_size, context
        # Each kind keeps the size of its first batch, so that it is compiled once.
        self._sizes: dict[_Kind, int] = {}

    def _members(self, path: LayerPath) -> list[_Member]:
        experts, parts = np.ndindex(*self._matrices[path].shape[:-2]), grids_by_part(self._formats[path])
        return [_Member(path, expert, part) for expert in experts for part in parts]

    def _grid(self, member: _Member) -> NumberFormat:
        return grids_by_part(self._formats[member.path])[member.part]

    def _file(self, member: _Member) -> Path:
        path, expert, part = member
        name = part.name_in(layer_name(path)) if part else layer_name(path)
        return self._context.output / UNFINISHED / ".".join([name, *map(str, expert), "safetensors"])

    def has(self, path: LayerPath) -> bool:
        """Whether nothing is left to do for this matrix."""
        return path not in self._formats or all(self._file(member).exists() for member in self._members(path))

    def _kind(self, member: _Member, outline: Sketch) -> _Kind:
        (path, _, part), factors = member, outline.get(member.path)
        *_, rows, columns = self._matrices[path].shape
        blocks = int(factors is not None), 0
        if factors is not None and factors.output is not None:
            blocks = 1, blocks_of_part(factors.output, part) if part else block_count(factors.output, rows)
        return _Kind(part.rows if part else rows, columns, self._grid(member), path[0] == ".embedding", blocks)

    def _batches(self, paths: Iterable[LayerPath], outline: Sketch) -> list[tuple[_Kind, list[_Member]]]:
        """The largest matrices come first, and an embedding table last."""
        kinds: dict[_Kind, list[_Member]] = defaultdict(list)
        for path in filter(self._formats.__contains__, paths):
            for member in self._members(path):
                kinds[self._kind(member, outline)].append(member)
        batches = []
        for kind in sorted(kinds, key=lambda kind: (kind.is_embedding, -kind.rows * kind.columns)):
            members = kinds[kind]
            size = batch_size_for(len(members), kind.working_bytes, self._batch_size, self._context.memory_bytes)
            size = self._sizes.setdefault(kind, size)
            batches += [(kind, members[first : first + size]) for first in range(0, len(members), size)]
        return batches

    def _round_batch(
        self, kind: _Kind, members: Sequence[_Member], sketch: Sketch, device: jax.Device
    ) -> list[_Result]:
        """Rounds on `device`, and returns host arrays."""
        method, signs = self._method, kind.signs
        if members[0].path == TIED_TABLE:
            method = replace(method, damping=max(method.damping, _TIED_DAMPING))

        # The experts of a layer follow each other, and are read together.
        @lru_cache(maxsize=1)
        def layer_arrays(path: LayerPath) -> tuple[np.ndarray, Factors[Any] | None]:
            return stored_weights(self._matrices[path]), sketch.get(path)

        def read(member: _Member) -> Matrix:
            path, expert, part = member
            arrays = jax.tree.map(lambda array: put(_of_expert(array, expert), sharding), layer_arrays(path))
            return Matrix(layer_name(path), *(take_part(*arrays, part=part) if part else arrays))

        with on_device(device) as sharding:
            batch, predictions = _OnDemand(read, members), list[jax.Array]()
            # The head's factor has no gradients in it, and so predicts nothing.
            predict = None if kind.is_embedding else predictions.append
            results = round_on_device(batch, self._sizes[kind], signs, kind.format, method, self._context.warn, predict)
            packed = to_host([pack_on_device(rounded, format=kind.format) for rounded in results])
            divergences = to_host(predictions[0]).tolist() if predictions else [None] * len(packed)
            return list(zip(packed, divergences, strict=False))

    def round(self, paths: Iterable[LayerPath], sketch: Sketch, on_batch: Callable[[int], None]) -> None:
        """Rounds and saves those of `paths` that have a format, to nearest if the sketch does not cover them.

        It calls `on_batch` with the number of weights in each batch that ends. An error there cancels the others.
        """
        batches = self._batches(paths, outline_of(sketch))
        if rehearsal := current_rehearsal():
            for kind, members in dict(batches).items():
                self._round_batch(kind, members[:1] * min(2, self._sizes[kind]), sketch, rehearsal.devices[0])
            return
        devices = jax.local_devices()
        turns = max(len(devices), min(_CPU_THREADS, len(os.sched_getaffinity(0))) if is_cpu(devices[0]) else 0)
        # A device goes on while its last batch is being saved.
        workers = [(device, WriteBehind()) for device in islice(cycle(devices), turns)]
        idle: SimpleQueue[tuple[jax.Device, WriteBehind]] = SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def work(batch: tuple[_Kind, list[_Member]]) -> int:
            kind, members = batch
            # An attempt with another batch size may have rounded part of this batch.
            if waiting := [member for member in members if not self._file(member).exists()]:
                device, writes = idle.get()
                try:
                    writes.start(partial(self._save, kind, waiting), self._round_batch(kind, waiting, sketch, device))
                finally:
                    idle.put((device, writes))
            return len(members) * kind.rows * kind.columns

        with ExitStack() as stack:
            for _, writes in workers:
                stack.callback(writes.wait)
            # One device is driven from this thread, whose time is divided among the phases.
            ended: Iterator[int] = map(work, batches)
            if turns > 1:
                stack.enter_context(phase("device"))
                stack.callback((pool := ThreadPoolExecutor(turns)).shutdown, cancel_futures=True)
                ended = pool.map(work, batches)
            for weights in ended:
                on_batch(weights)

    def _save(self, kind: _Kind, members: Sequence[_Member], results: Sequence[_Result]) -> None:
        for member, (packed, divergence) in zip(members, results, strict=True):
            save_packed(self._file(member), packed, kind.format, divergence)

    def prediction(self, path: LayerPath, part: Part | None = None) -> float | None:
        """The KL that a finished matrix or part is predicted to add to one sequence. None if rounded to nearest."""
        files = (self._file(member) for member in self._members(path) if part in (None, member.part))
        predictions = [each for each in map(load_prediction, files) if each is not None]
        return sum(predictions) if predictions else None

    def flops(self, sketch: Sketch) -> float:
        kinds = (self._kind(member, outline_of(sketch)) for path in self._formats for member in self._members(path))
        return sum(rounding_flops(kind.rows, kind.columns, kind.blocks) for kind in kinds)

    def results(self) -> dict[LayerPath, Callable[[], AnyMatrix]]:
        """For each matrix, a function that reads it from disk as lalamo's matrix."""

        def read(path: LayerPath) -> AnyMatrix:
            matrix, format, members = self._matrices[path], self._formats[path], self._members(path)
            each = [load_packed(self._file(member), self._grid(member)) for member in members]
            signs = self._kind(members[0], {}).signs
            packed = (
                join_packed(each, format)
                if isinstance(format, JoinedFormat)
                else stack_experts(each, matrix.shape[:-2])
            )
            return packed_to_lalamo(
                packed, signs, format.as_stored, is_sharded=matrix.is_sharded, layout=layout_of(matrix)
            )

        return {path: partial(read, path) for path in self._formats}


def _of_expert(array: Any, expert: tuple[int, ...]) -> Any:
    """One expert's part of an array that is on the host, on the devices, or a rehearsal's placeholder."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return placeholder_array(array.shape[len(expert) :], array.dtype)
    if isinstance(array, jax.Array) and expert:
        with jax.set_mesh(array.sharding.mesh):  # type: ignore[attr-defined]
            return array[expert]
    return array[expert] if expert else array
