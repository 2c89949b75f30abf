"""Rounding an m x n matrix with YAQA's error feedback, in O(mn(m + n)).

The notation: W is the matrix, Wq its rounded values, and D = W - Wq the error. U_I and U_O are the feedback matrices of
the input and output factors, and A = D (I + U_I^T) is the error as it spreads along each row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..formats import NumberFormat
from .codes import Units
from .grid import Rounded, round_groups, round_groups_in_metric, units_of

_TILE_ROWS = 32
_TILE_COLUMNS = 192
_INDEPENDENT_ROWS = 4096


class Feedback(NamedTuple):
    """A block LDL factorization of a factor H, from which rounding errors are fed back.

    H[order][:, order] = (I + U^T) B (I + U), with U strictly block-upper and B block-diagonal.
    """

    # U: how much of each weight's error goes to each weight in an earlier block.
    between: Float[Array, "size size"]
    # The Cholesky factors of B's blocks.
    within: Float[Array, "blocks block_size block_size"]
    # A permutation that keeps each block together. Rounding starts at its end.
    order: Int[Array, " size"]
    # False if the Cholesky factorization failed.
    exists: Bool[Array, ""]
    # The factor was divided by its mean diagonal, and then got the damping.
    mean_diagonal: Float[Array, ""]
    damping: Float[Array, ""]


def feedback_matrix(
    factor: Float[Array, "size size"], damping: Float[Array, ""] | float, *, block_size: int, reorder: bool = False
) -> Feedback:
    """Scales the factor to a mean diagonal of one, adds `damping` to the diagonal, and factorizes it.

    With `reorder`, the weights with the largest diagonal are rounded first, while the most others are left to make up
    for their errors.
    """
    size = len(factor)
    blocks, order, diagonal = size // block_size, jnp.arange(size), jnp.diagonal(factor).reshape(-1, block_size)
    if reorder:
        ranked = jnp.argsort(diagonal.sum(1))
        order = (ranked[:, None] * block_size + jnp.argsort(diagonal, axis=1)[ranked]).reshape(size)
        factor = factor[order][:, order]
    mean = diagonal.mean()
    damped = factor / jnp.where(mean > 0, mean, 1) + damping * jnp.eye(size, dtype=factor.dtype)
    lower = jnp.linalg.cholesky(damped, symmetrize_input=False)
    if block_size == 1:
        unit, within = lower.T / jnp.diagonal(lower)[:, None], jnp.diagonal(lower)[:, None, None]
    else:
        bands = lower.T.reshape(blocks, block_size, size)
        within = bands.reshape(blocks, block_size, blocks, block_size)[jnp.arange(blocks), :, jnp.arange(blocks)].mT
        unit = jax.lax.linalg.triangular_solve(within.mT, bands, left_side=True, lower=False).reshape(size, size)
    block = jnp.arange(size) // block_size
    between = jnp.where(block[:, None] < block, unit, 0)
    return Feedback(between, within, order, jnp.isfinite(unit).all(), mean, jnp.asarray(damping, mean.dtype))


def round_with_feedback(
    weights: Array, inputs: Feedback, outputs: Feedback | None, format: NumberFormat, candidates: int, kernels: str
) -> Rounded:
    """Finds the fixed point of Wq = Q(W + D U_I^T + U_O A), where Q rounds a group. Without `outputs` this is LDLQ.

    YAQA's objective is then a sum over the groups of Q's error, each measured by its block of the input factor's B. Q
    makes that error small too, by trying `candidates` grids. With zero candidates it rounds to nearest, as lalamo does.
    """

    def quantize(groups: Array, within: Array, units: Units | None) -> tuple[Array, Rounded]:
        if candidates:
            rounded = round_groups_in_metric(groups, within, format, candidates, kernels, units)
        else:
            rounded = round_groups(groups, format, units)
        return rounded.values(), rounded.stored(format)

    units = units_of(weights.reshape(len(weights), -1, format.group_size), format)
    units = jax.tree.map(lambda unit: unit[:, inputs.order[:: format.group_size] // format.group_size], units)
    weights = weights[:, inputs.order]
    with jax.default_matmul_precision("highest"):
        if outputs is None:
            rounded = _round_rows(weights, units, inputs, quantize)
        else:
            ordered, units = jax.tree.map(lambda array: array[outputs.order], (weights, units))
            rounded = _round_tiles(ordered, units, inputs, outputs.between, quantize)
            rounded = Rounded(*(array[jnp.argsort(outputs.order)] for array in rounded))
    groups = jnp.argsort(inputs.order[:: format.group_size])
    codes = rounded.codes.reshape(weights.shape)[:, jnp.argsort(inputs.order)].reshape(rounded.codes.shape)
    return Rounded(codes, rounded.scales[:, groups], rounded.zero_points[:, groups])


# Rounds some groups, given the Cholesky factors of their blocks of B, and their units. Returns their values and codes.
type _Quantize = Callable[[Array, Array, Units | None], tuple[Array, Rounded]]
type _Pair = tuple[Array, Array]


def _in_bands(array: Array, rows: int) -> Array:
    """Splits a matrix into bands of `rows` rows. It pads with zeros, which round exactly and feed no error back."""
    return jnp.pad(array, ((0, -len(array) % rows), (0, 0))).reshape(-1, rows, array.shape[1])


def _round_rows(weights: Array, units: Units | None, inputs: Feedback, quantize: _Quantize) -> Rounded:
    """LDLQ. Rows do not depend on each other, so many are rounded together, one column of groups at a time."""
    groups, group_size, _ = inputs.within.shape

    def round_band(rows: tuple[Array, Units | None]) -> Rounded:
        band, units = rows

        def round_column(errors: Array, column: tuple[Array, Array, Array]) -> tuple[Array, Rounded]:
            first, from_right, within = column
            own_units = jax.tree.map(lambda unit: unit[:, first // group_size], units)
            original = jax.lax.dynamic_slice_in_dim(band, first, group_size, axis=1)
            values, rounded = quantize(original + errors @ from_right.T, within[None], own_units)
            return jax.lax.dynamic_update_slice_in_dim(errors, original - values, first, 1), rounded

        columns = jnp.arange(groups) * group_size, inputs.between.reshape(groups, group_size, -1), inputs.within
        _, rounded = jax.lax.scan(round_column, jnp.zeros_like(band), columns, reverse=True)
        return Rounded(*(array.swapaxes(0, 1) for array in rounded))

    bands = -(-len(weights) // _INDEPENDENT_ROWS)
    rounded = jax.lax.map(
        round_band, jax.tree.map(partial(_in_bands, rows=-(-len(weights) // bands)), (weights, units))
    )
    return Rounded(*(array.reshape(-1, *array.shape[2:])[: len(weights)] for array in rounded))


def _round_tiles(
    weights: Array, units: Units | None, inputs: Feedback, from_below: Array, quantize: _Quantize
) -> Rounded:
    """YAQA. A tile depends only on tiles below it and to its right, so a whole anti-diagonal is rounded at once.

    A is kept (as `spread`) while tiles are finished. That makes each weight cost O(m + n), nearly all of it in two
    matrix products.
    """
    (outputs, width), (groups, group_size, _) = weights.shape, inputs.within.shape
    # A tile is as many groups wide as fit in _TILE_COLUMNS and divide the row evenly.
    tile_groups = max(count for count in range(1, max(1, _TILE_COLUMNS // group_size) + 1) if groups % count == 0)
    rows = _TILE_ROWS * (2 if outputs >= 2 * width else 1)
    columns, size = jnp.arange(groups // tile_groups), tile_groups * group_size
    weights = _in_bands(weights, rows).reshape(-1, rows, len(columns), size)
    units = jax.tree.map(lambda unit: _in_bands(unit, rows).reshape(-1, rows, len(columns), tile_groups), units)
    bands = len(weights)
    from_below = jnp.pad(from_below, (0, -outputs % rows)).reshape(bands, rows, -1)
    from_right = inputs.between.reshape(len(columns), size, width)
    inner_right = from_right.reshape(len(columns), size, len(columns), size)[columns, :, columns]
    inner_below = from_below.reshape(bands, rows, bands, rows)[jnp.arange(bands), :, jnp.arange(bands)]
    inner_below = _skewed_feedback(inner_below, tile_groups)
    sweep = jax.vmap(partial(_sweep, quantize=quantize))
    within = inputs.within.reshape(len(columns), tile_groups, group_size, group_size)

    def round_diagonal(state: _Pair, diagonal: Array) -> tuple[_Pair, Rounded]:
        errors, spread = state
        band = jnp.clip(diagonal - columns, 0, bands - 1)
        sideways = errors[band].reshape(-1, rows, width) @ from_right.mT
        upwards = from_below[band] @ spread.reshape(len(columns), -1, size)
        tiles = weights[band, :, columns], sideways, upwards
        tile_units = jax.tree.map(lambda unit: unit[band, :, columns], units)
        error, tile_spread, rounded = sweep(tiles, tile_units, inner_right, inner_below[band], within)
        # Near the corners the diagonal runs off the matrix, and those tiles are dropped.
        band = jnp.where(band == diagonal - columns, band, bands)
        errors = errors.at[band, :, columns].set(error, mode="drop")
        return (errors, spread.at[columns, band].set(tile_spread, mode="drop")), rounded

    start = jnp.zeros_like(weights), jnp.zeros((len(columns), bands, rows, size), weights.dtype)
    _, by_diagonal = jax.lax.scan(round_diagonal, start, jnp.arange(bands + len(columns) - 1), reverse=True)

    def in_place(array: Array) -> Array:
        tiles = array[jnp.arange(bands)[:, None] + columns, columns].swapaxes(1, 2)
        return tiles.reshape(bands * rows, groups, *array.shape[4:])[:outputs]

    return Rounded(*map(in_place, by_diagonal))


# Inside a tile, step s of the loop rounds row s - g of group g. A "skewed" array is indexed by that step instead of by
# row, so the loop reads slices and needs no gather.


def _skewed(array: Float[Array, "rows groups ..."]) -> Float[Array, "steps groups ..."]:
    groups = array.shape[1]
    padding = [(0, 0)] * (array.ndim - 2)
    return jnp.stack([jnp.pad(array[:, g], [(g, groups - 1 - g), *padding]) for g in range(groups)], axis=1)


def _unskewed(array: Float[Array, "steps groups ..."]) -> Float[Array, "rows groups ..."]:
    steps, groups = array.shape[:2]
    return jnp.stack([array[g : g + steps - groups + 1, g] for g in range(groups)], axis=1)


def _skewed_feedback(blocks: Float[Array, "bands rows rows"], groups: int) -> Float[Array, "bands steps groups steps"]:
    return jnp.stack([jnp.pad(blocks, [(0, 0)] + [(g, groups - 1 - g)] * 2) for g in range(groups)], axis=2)


def _sweep(
    tile: tuple[Float[Array, "rows columns"], ...],
    units: Units | None,
    from_right: Float[Array, "columns columns"],
    from_below: Float[Array, "steps groups steps"],
    within: Float[Array, "groups group_size group_size"],
    quantize: _Quantize,
) -> tuple[Array, Array, Rounded]:
    """Rounds one tile along its own anti-diagonals, and returns its D, its A and its codes.

    `tile` holds three arrays: the weights, the feedback from the tiles to the right, and the feedback from those below.
    """
    weights = tile[0]
    groups, group_size, _ = within.shape
    to_left = from_right.T.reshape(groups, group_size, -1)
    is_own_group = jnp.eye(groups, dtype=bool)[:, :, None]

    def round_diagonal(state: _Pair, step: tuple[Any, ...]) -> tuple[_Pair, tuple[Array, Rounded]]:
        # Each group holds the feedback that its current row has gathered, and passes it to the group on its left.
        (pending, spread), (index, below, own_units, original, sideways, upwards) = state, step
        sideways += jnp.where(is_own_group, pending.reshape(groups, groups, group_size), 0).sum(1)
        upwards += jnp.einsum("gs,gsc->gc", below, spread)
        values, rounded = quantize(original + sideways + upwards, within, own_units)
        error = original - values
        pending = jnp.pad((pending + jnp.einsum("gc,gcx->gx", error, to_left))[1:], ((0, 1), (0, 0)))
        spread = jax.lax.dynamic_update_index_in_dim(spread, error + sideways, index, axis=1)
        return (pending, spread), (error, rounded)

    steps = len(from_below)
    start = jnp.zeros((groups, len(from_right)), weights.dtype), jnp.zeros((groups, steps, group_size), weights.dtype)
    skewed = (_skewed(array.reshape(-1, groups, group_size)) for array in tile)
    by_step = jnp.arange(steps), from_below, jax.tree.map(_skewed, units), *skewed
    (_, spread), (errors, rounded) = jax.lax.scan(round_diagonal, start, by_step, reverse=True)
    errors, spread = (_unskewed(array).reshape(weights.shape) for array in (errors, spread.swapaxes(0, 1)))
    return errors, spread, jax.tree.map(_unskewed, rounded)
