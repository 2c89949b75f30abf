"""The integer grid of a group of weights, and rounding groups to it."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The scales that a search tries, as shares of the min-max one.
_SEARCHED_SHARES = (0.8, 1.05)
_SMALLEST_SCALE = 1e-20


@dataclass(frozen=True)
class Grid:
    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    scale_dtype: str = "bfloat16"

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def storable(self, scales: Array) -> Array:
        """The float32 scales as they will be stored, so that codes are chosen against the real ones."""
        # A cast there and back may be optimized away.
        stored = jnp.finfo(self.scale_dtype)
        return jax.lax.reduce_precision(jnp.maximum(scales, _SMALLEST_SCALE), stored.nexp, stored.nmant)


class Rounded(NamedTuple):
    """Codes and zero points are whole numbers."""

    codes: Float[Array, "*rows groups group_size"]
    scales: Float[Array, "*rows groups"]
    zero_points: Float[Array, "*rows groups"]

    def values(self) -> Float[Array, "*rows groups group_size"]:
        return (self.codes - self.zero_points[..., None]) * self.scales[..., None]


def round_groups(groups: Float[Array, "*rows groups group_size"], grid: Grid) -> Rounded:
    """lalamo's min-max grid, widened to hold zero: a zero point cannot leave the range of the codes."""
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    if grid.symmetric:
        scales = grid.storable(jnp.maximum(high, -low) / (grid.top // 2))
        zero_points = jnp.full_like(scales, grid.top // 2 + 1)
    else:
        scales = grid.storable((high - low) / grid.top)
        zero_points = jnp.clip(jnp.round(-low / scales), 0, grid.top)
    codes = jnp.clip(jnp.round(groups / scales[..., None] + zero_points[..., None]), 0, grid.top)
    return Rounded(codes, scales, zero_points)


@partial(jax.jit, static_argnames="grid")
def round_to_nearest(weights: Float[Array, "outputs inputs"], *, grid: Grid) -> Rounded:
    return round_groups(weights.reshape(len(weights), -1, grid.group_size), grid)


def round_groups_in_metric(
    groups: Float[Array, "groups group_size"],
    lower: Float[Array, "groups group_size group_size"],
    grid: Grid,
    candidates: int,
) -> Rounded:
    """Makes |error @ lower| small, by feeding each weight's error to those before it in its group.

    The scale has to be fixed before that, so the pass is run for several at once, and each group keeps its best.
    """
    nearest = round_groups(groups, grid)
    shares = jnp.concatenate([jnp.ones(1), jnp.linspace(*_SEARCHED_SHARES, candidates - 1)])[:, None]
    scales = grid.storable(nearest.scales * shares)
    # A narrower grid keeps the middle of the range in its middle.
    middle = (jnp.minimum(groups.min(-1), 0) + jnp.maximum(groups.max(-1), 0)) / 2
    centred = jnp.clip(jnp.round(grid.top / 2 - middle / scales), 0, grid.top)
    zero_points = jnp.where((shares == 1) | grid.symmetric, nearest.zero_points, centred)
    pivots = jnp.diagonal(lower, axis1=1, axis2=2)
    # Groups go last, where the arithmetic is contiguous.
    spreading = (lower / pivots[:, None]).transpose(1, 2, 0)

    def round_column(state: tuple[Array, Array], column: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (fed_back, cost), (index, weights, spread, pivot) = state, column
        target = weights + fed_back[index]
        codes = jnp.clip(jnp.round(target / scales + zero_points), 0, grid.top)
        values = (codes - zero_points) * scales
        return (fed_back + (weights - values) * spread[:, None], cost + jnp.square((target - values) * pivot)), codes

    start = jnp.zeros((grid.group_size, *scales.shape), groups.dtype), jnp.zeros_like(scales)
    columns = jnp.arange(grid.group_size), groups.T, spreading, pivots.T
    (_, cost), codes = jax.lax.scan(round_column, start, columns, reverse=True)
    best, each = cost.argmin(0), jnp.arange(len(groups))
    return Rounded(codes[:, best, each].T, scales[best, each], zero_points[best, each])
