"""Rounding a matrix with YAQA's error feedback, in O(mn(m+n))."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .grid import Grid, Rounded, round_groups, round_groups_in_metric

_TILE_ROWS = 128


class Feedback(NamedTuple):
    """H = (I + L) B (I + L)^T, with L strictly block-lower and B block-diagonal."""

    between: Float[Array, "size size"]
    # The Cholesky factors of B's blocks.
    within: Float[Array, "blocks block_size block_size"]
    exists: Bool[Array, ""]


@partial(jax.jit, static_argnames="block_size")
def feedback_matrix(
    factor: Float[Array, "size size"], damping: Float[Array, ""] | float, *, block_size: int
) -> Feedback:
    """Of the factor scaled to a mean diagonal of one, and damped. JAX's Cholesky gives NaN where it fails."""
    size = len(factor)
    identity = jnp.eye(size, dtype=factor.dtype)
    mean = jnp.trace(factor) / size
    lower = jnp.linalg.cholesky(factor / jnp.where(mean > 0, mean, 1) + damping * identity, symmetrize_input=False)
    if block_size == 1:
        unit, diagonal = lower / jnp.diagonal(lower), jnp.diagonal(lower)[:, None, None]
    else:
        blocks = size // block_size
        columns = lower.reshape(size, blocks, block_size).swapaxes(0, 1)
        diagonal = columns.reshape(blocks, blocks, block_size, block_size)[jnp.arange(blocks), jnp.arange(blocks)]
        unit = jax.lax.linalg.triangular_solve(diagonal, columns, lower=True).swapaxes(0, 1).reshape(size, size)
    block = jnp.arange(size) // block_size
    return Feedback(jnp.where(block[:, None] > block, unit, 0), diagonal, jnp.isfinite(unit).all())


@partial(jax.jit, static_argnames=("grid", "candidates"))
def round_with_feedback(
    weights: Float[Array, "outputs inputs"],
    input_feedback: Float[Array, "inputs inputs"],
    output_feedback: Float[Array, "outputs outputs"],
    within_groups: Float[Array, "groups group_size group_size"] | None = None,
    *,
    grid: Grid,
    candidates: int = 1,
) -> Rounded:
    """The fixed point of Wq = Q(W + D L_I + L_O^T A), where D = W - Wq and A = D (I + L_I).

    A group depends only on those below it and to its right. Keeping A up to date as groups are finished is what makes
    a group cost O(m + n) a weight. Tiles of rows go from the bottom up, so that the feedback from all finished tiles is
    one matrix product.

    The objective is then a sum over groups of what Q leaves, each in the metric of its block of B_I. With those blocks
    as `within_groups`, Q makes that small too, over `candidates` scales. Without them it rounds to nearest.
    """
    outputs, inputs = weights.shape
    tile_rows = min(_TILE_ROWS, outputs)
    padding = -outputs % tile_rows
    tiles = (outputs + padding) // tile_rows
    # Rows of zeros round exactly and feed nothing back.
    weights = jnp.pad(weights, ((0, padding), (0, 0))).reshape(tiles, tile_rows, inputs)
    from_below = jnp.pad(output_feedback, (0, padding)).T.reshape(tiles, tile_rows, -1)
    from_right = input_feedback.T.reshape(-1, grid.group_size, inputs)

    def quantize(groups: Array) -> Rounded:
        if within_groups is None:
            return round_groups(groups, grid)
        return round_groups_in_metric(groups, within_groups, grid, candidates)

    def round_tile(spread: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Rounded]:
        first_row, tile_weights, feedback = tile
        within = jax.lax.dynamic_slice_in_dim(feedback, first_row, tile_rows, axis=1)
        tile_spread, rounded = _sweep(tile_weights, feedback @ spread, from_right, within, quantize)
        return jax.lax.dynamic_update_slice_in_dim(spread, tile_spread, first_row, axis=0), rounded

    with jax.default_matmul_precision("highest"):
        _, rounded = jax.lax.scan(
            round_tile,
            jnp.zeros((outputs + padding, inputs), weights.dtype),
            (jnp.arange(tiles) * tile_rows, weights, from_below),
            reverse=True,
        )
    return Rounded(*(array.reshape(-1, *array.shape[2:])[:outputs] for array in rounded))


def _sweep(
    weights: Float[Array, "rows inputs"],
    from_finished: Float[Array, "rows inputs"],
    from_right: Float[Array, "groups group_size inputs"],
    from_below: Float[Array, "rows rows"],
    quantize: Callable[[Array], Rounded],
) -> tuple[Float[Array, "rows inputs"], Rounded]:
    """Rounds one tile along its anti-diagonals, whose groups are independent. Returns its A too."""
    rows, inputs = weights.shape
    groups = jnp.arange(len(from_right))
    shape = (rows, *from_right.shape[:2])
    weights, from_finished = weights.reshape(shape), from_finished.reshape(shape)

    def round_diagonal(state: tuple[Array, Array], diagonal: Array) -> tuple[tuple[Array, Array], Rounded]:
        errors, spread = state
        row = jnp.clip(diagonal - groups, 0, rows - 1)
        original = weights[row, groups]
        sideways = jnp.einsum("gci,gi->gc", from_right, errors[row].reshape(-1, inputs))
        upwards = jnp.einsum("gr,grc->gc", from_below[row], spread)
        rounded = quantize(original + from_finished[row, groups] + sideways + upwards)
        error = original - rounded.values()
        # Near the corners the diagonal runs off the tile, and those groups are dropped.
        row = jnp.where(row == diagonal - groups, row, rows)
        errors = errors.at[row, groups].set(error, mode="drop")
        return (errors, spread.at[groups, row].set(error + sideways, mode="drop")), rounded

    zeros = jnp.zeros(shape, weights.dtype)
    (_, spread), by_diagonal = jax.lax.scan(
        round_diagonal, (zeros, zeros.swapaxes(0, 1)), jnp.arange(rows + len(groups) - 1), reverse=True
    )
    diagonal_of = jnp.arange(rows)[:, None] + groups
    return spread.swapaxes(0, 1).reshape(rows, inputs), Rounded(*(array[diagonal_of, groups] for array in by_diagonal))
