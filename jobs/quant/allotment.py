"""Choosing each layer's bits and group size so that the model meets a size with the least predicted KL."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import jax
import numpy as np
from lalamo.modules import Decoder

from ..formats import UNQUANTIZED, NumberFormat, spare_bits, spare_bytes
from ..model.layers import AnyMatrix, LayerPath, Matrices, stored_weights
from ..runtime.compiled import size_bytes
from ..runtime.mesh import on_host
from ..sketch.store import Sketch
from ..sketch.symmetric import Triangle, trace
from .batching import Formats
from .grid import least_squared_errors
from .sizes import decoder_matrices, stored_bytes, total_bits, weight_count

# The formats that each matrix may get.
type FormatOptions = Mapping[LayerPath, Sequence[NumberFormat]]
# What each of those would take of the budget.
type _Costs = Mapping[LayerPath, Mapping[NumberFormat, float]]

# A grid's error is measured on this many random weights.
_TRIAL_WEIGHTS = 2**15


def allot_size(
    decoder: Decoder, matrices: Matrices, options: FormatOptions, sketch: Sketch, candidates: int, size_mib: float
) -> Formats:
    """The formats with which the whole file takes no more than `size_mib`."""
    costs = {path: {each: stored_bytes(matrices[path], each) for each in options[path]} for path in options}
    others = size_bytes(decoder) - size_bytes(list(matrices.values()))
    smallest = others + sum(min(each.values()) for each in costs.values())
    spare = spare_bytes(size_mib, smallest, len(matrices), len(jax.tree.leaves(decoder)))
    return _spend(spare, costs, matrices, sketch, candidates)


def allot_bits(
    matrices: Matrices, options: FormatOptions, sketch: Sketch, candidates: int, bits_per_weight: float
) -> Formats:
    """The formats with which the decoder's matrices take no more than `bits_per_weight` on average."""
    counted = decoder_matrices(matrices)
    costs = {path: {each: total_bits(counted[path], each) for each in options[path]} for path in counted}
    spare = spare_bits(bits_per_weight, sum(min(each.values()) for each in costs.values()), weight_count(counted))
    return {path: each[-1] for path, each in options.items()} | _spend(spare, costs, matrices, sketch, candidates)


def _spend(
    spare: float, costs: _Costs, matrices: Matrices, sketch: Sketch, candidates: int
) -> dict[LayerPath, NumberFormat]:
    """Starts each matrix at its smallest option, and then always takes the upgrade that saves most KL for its cost."""
    options = {path: list(each) for path, each in costs.items()}
    chosen = {path: min(each, key=each.__getitem__) for path, each in costs.items()}
    flexible = [path for path in options if len(options[path]) > 1]
    sensitivity = {path: _sensitivity(matrices[path], sketch[path].input) for path in flexible}
    # A heap of (minus the gain per cost, the matrix, the index of the new option, the index of the one it replaces).
    upgrades: list[tuple[float, LayerPath, int, int]] = []

    def distortion(format: NumberFormat) -> float:
        return _distortion(replace(format, hadamard=False), max(1, candidates))

    def add_upgrades(path: LayerPath) -> None:
        for index, option in enumerate(options[path]):
            gain = sensitivity[path] * (distortion(chosen[path]) - distortion(option))
            if gain > 0:
                cost = costs[path][option] - costs[path][chosen[path]]
                heapq.heappush(upgrades, (-gain / max(1, cost), path, index, options[path].index(chosen[path])))

    for path in sensitivity:
        add_upgrades(path)
    while upgrades:
        _, path, index, replaced = heapq.heappop(upgrades)
        cost = costs[path][options[path][index]] - costs[path][chosen[path]]
        if options[path][replaced] == chosen[path] and cost <= spare:
            chosen[path], spare = options[path][index], spare - cost
            add_upgrades(path)
    return chosen


def _sensitivity(matrix: AnyMatrix, input_factor: Triangle) -> float:
    """Twice the predicted KL if the errors were as large as the weights.

    It uses the trace of the Fisher matrix, which equals the trace of either factor.
    """
    power = np.square(stored_weights(matrix), dtype=np.float32).mean((-2, -1))
    return float((trace(input_factor) * power).sum())


@cache
def _distortion(format: NumberFormat, candidates: int) -> float:
    """The grid's mean squared error on standard normal weights, when each group tries this many candidates."""
    if format.bits == UNQUANTIZED:
        return 0
    groups = np.random.default_rng(0).standard_normal(_TRIAL_WEIGHTS, np.float32).reshape(-1, format.group_size)
    with on_host():
        errors = jax.jit(least_squared_errors, static_argnums=(1, 2))(groups, format, candidates)
    return float(np.asarray(errors).sum()) / _TRIAL_WEIGHTS
