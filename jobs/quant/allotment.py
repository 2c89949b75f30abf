"""Choosing each layer's bits and group size so that the model meets a size with the least predicted KL."""

import heapq
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from lalamo.compressed.int import IntSpec
from lalamo.modules import Decoder

from ..formats import UNQUANTIZED, NumberFormat, spare_bytes
from ..model.layers import AnyMatrix, LayerPath, Matrices, stored_weights
from ..runtime.compiled import size_bytes
from ..sketch.store import Sketch
from ..sketch.symmetric import Triangle, trace
from .batching import Formats

# The formats that each matrix may get.
type FormatOptions = Mapping[LayerPath, Sequence[NumberFormat]]


def stored_bytes(matrix: AnyMatrix, format: NumberFormat) -> int:
    return size_bytes(matrix) if format.bits == UNQUANTIZED else format.stored_bytes(matrix.shape, 0)


def _sensitivity(matrix: AnyMatrix, input_factor: Triangle) -> float:
    """Twice the predicted KL if the errors were as large as the weights.

    It uses the trace of the Fisher matrix, which equals the trace of either factor.
    """
    power = np.square(stored_weights(matrix), dtype=np.float32).mean((-2, -1))
    return float((trace(input_factor) * power).sum())


def _distortion(format: NumberFormat) -> float:
    """The format's mean squared rounding error, relative to the mean square of the weights."""
    if format.bits == UNQUANTIZED:
        return 0
    return IntSpec(4 if format.bits == 4 else 8, format.group_size, format.symmetric).distortion


def allot(decoder: Decoder, matrices: Matrices, options: FormatOptions, sketch: Sketch, size_mib: float) -> Formats:
    """Starts each matrix at its smallest option, and then always takes the upgrade that saves most KL per byte."""
    sizes = {path: {each: stored_bytes(matrices[path], each) for each in options[path]} for path in options}
    chosen = {path: min(sizes[path], key=sizes[path].__getitem__) for path in options}
    others = size_bytes(decoder) - size_bytes(list(matrices.values()))
    smallest = others + sum(sizes[path][chosen[path]] for path in chosen)
    spare = spare_bytes(size_mib, smallest, len(matrices), len(jax.tree.leaves(decoder)))
    flexible = [path for path in options if len(options[path]) > 1]
    sensitivity = {path: _sensitivity(matrices[path], sketch[path].input) for path in flexible}
    # A heap of (minus the gain per byte, the matrix, the index of the new option, the index of the one it replaces).
    upgrades: list[tuple[float, LayerPath, int, int]] = []

    def add_upgrades(path: LayerPath) -> None:
        for index, option in enumerate(options[path]):
            gain = sensitivity[path] * (_distortion(chosen[path]) - _distortion(option))
            if gain > 0:
                cost = sizes[path][option] - sizes[path][chosen[path]]
                heapq.heappush(upgrades, (-gain / max(1, cost), path, index, options[path].index(chosen[path])))

    for path in sensitivity:
        add_upgrades(path)
    while upgrades:
        _, path, index, replaced = heapq.heappop(upgrades)
        cost = sizes[path][options[path][index]] - sizes[path][chosen[path]]
        if options[path][replaced] == chosen[path] and cost <= spare:
            chosen[path], spare = options[path][index], spare - cost
            add_upgrades(path)
    return chosen
