"""Choosing each layer's bits and group size so that the model meets a size with the least predicted KL."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache

import jax
import numpy as np
from lalamo.modules import Decoder

from ..formats import UNQUANTIZED, NumberFormat, spare_bits, spare_bytes
from ..joined import MatrixFormat, Options, Part, joined_format, largest, options_by_part
from ..model.layers import AnyMatrix, LayerPath, Matrices, layer_name
from ..runtime.compiled import size_bytes
from ..runtime.mesh import on_host
from ..sketch.store import Sketch
from .batching import Formats
from .grid import least_squared_errors
from .knapsack import Choice, least_loss
from .sensitivity import Feeding, sensitivity
from .sizes import decoder_matrices, stored_bytes, total_bits, weight_count

type FormatOptions = Mapping[LayerPath, Options]
# What gets one grid: a whole matrix, or one part of it.
type _Piece = tuple[LayerPath, Part | None]
# What each of a piece's options would take of the budget.
type _Costs = Mapping[_Piece, Mapping[NumberFormat, float]]

# A grid's error is measured on this many random weights.
_TRIAL_WEIGHTS = 2**15
_NO_FEEDBACK = Feeding()


def allot_size(
    decoder: Decoder,
    matrices: Matrices,
    options: FormatOptions,
    sketch: Sketch,
    candidates: int,
    size_mib: float,
    feeding: Feeding = _NO_FEEDBACK,
) -> Formats:
    """The formats with which the whole file takes no more than `size_mib`. lalamo's file has only whole matrices."""
    costs: dict[_Piece, dict[NumberFormat, int]] = {
        (path, None): {each: stored_bytes(matrices[path], each) for each in options_by_part(options[path])[None]}
        for path in options
    }
    others = size_bytes(decoder) - size_bytes(list(matrices.values()))
    smallest = others + sum(min(each.values()) for each in costs.values())
    spare = spare_bytes(size_mib, smallest, len(matrices), len(jax.tree.leaves(decoder)))
    return _spend(spare, costs, _sensitivities(costs, matrices, sketch, feeding), candidates)


def allot_bits(
    matrices: Matrices,
    options: FormatOptions,
    sketch: Sketch,
    candidates: int,
    bits_per_weight: float,
    feeding: Feeding = _NO_FEEDBACK,
) -> Formats:
    """The formats with which the decoder's matrices take no more than `bits_per_weight` on average."""

    def bits(matrix: AnyMatrix, part: Part | None, grid: NumberFormat) -> float:
        return total_bits(matrix, grid) * (part.rows / matrix.shape[-2] if part else 1)

    counted = decoder_matrices(matrices)
    costs = {
        (path, part): {grid: bits(matrix, part, grid) for grid in grids}
        for path, matrix in counted.items()
        for part, grids in options_by_part(options[path]).items()
    }
    spare = spare_bits(bits_per_weight, sum(min(each.values()) for each in costs.values()), weight_count(counted))
    chosen = _spend(spare, costs, _sensitivities(costs, matrices, sketch, feeding), candidates)
    return {path: largest(each) for path, each in options.items()} | chosen


def _sensitivities(costs: _Costs, matrices: Matrices, sketch: Sketch, feeding: Feeding) -> dict[_Piece, float]:
    """Of the pieces that have a choice."""
    # A matrix's parts follow each other, and its factors are read from disk once for all of them.
    factors_of = lru_cache(maxsize=1)(sketch.__getitem__)
    return {
        (path, part): sensitivity(
            layer_name(path), matrices[path], factors_of(path), part, any(grid.hadamard for grid in grids), feeding
        )
        for (path, part), grids in costs.items()
        if len(grids) > 1
    }


def _spend(
    spare: float, costs: _Costs, sensitivities: Mapping[_Piece, float], candidates: int
) -> dict[LayerPath, MatrixFormat]:
    """The grids with the least predicted KL among those that take no more than `spare` beyond the smallest ones."""

    def menu(piece: _Piece) -> list[Choice]:
        least = min(costs[piece].values())
        distortions = (_distortion(replace(grid, hadamard=False), max(1, candidates)) for grid in costs[piece])
        return [
            Choice(math.ceil(cost - least), sensitivities[piece] * distortion)
            for cost, distortion in zip(costs[piece].values(), distortions, strict=True)
        ]

    picks = dict(zip(sensitivities, least_loss(list(map(menu, sensitivities)), int(spare)), strict=True))
    grids: dict[LayerPath, dict[Part | None, NumberFormat]] = defaultdict(dict)
    for (path, part), options in costs.items():
        grids[path][part] = list(options)[picks.get((path, part), 0)]
    return {path: joined_format(each) for path, each in grids.items()}


@cache
def _distortion(format: NumberFormat, candidates: int) -> float:
    """The grid's mean squared error on standard normal weights, when each group tries this many candidates."""
    if format.bits == UNQUANTIZED:
        return 0
    groups = np.random.default_rng(0).standard_normal(_TRIAL_WEIGHTS, np.float32).reshape(-1, format.group_size)
    with on_host():
        errors = jax.jit(least_squared_errors, static_argnums=(1, 2))(groups, format, candidates)
    return float(np.asarray(errors).sum()) / _TRIAL_WEIGHTS
