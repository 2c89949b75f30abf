"""The integer grid of a group of weights, and rounding groups to it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .grid_kernel import WIDEST_GROUP, kernel_pass

# A search narrows the min-max grid by between these numbers of its steps, and moves it by up to this many.
_NARROWING = (-1.5, 3.5)
_SHIFT = 0.25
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
        return (self.codes.astype(self.scales.dtype) - self.zero_points[..., None]) * self.scales[..., None]

    def stored(self) -> "Rounded":
        return Rounded(self.codes.astype(jnp.uint8), self.scales, self.zero_points.astype(jnp.uint8))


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


def _candidate_grids(groups: Float[Array, "*rows group_size"], grid: Grid, count: int) -> tuple[Array, Array]:
    """Scales and zero points along a new last axis. The first are the min-max ones."""
    nearest = round_groups(groups, grid)
    narrowing = np.concatenate([[0], np.linspace(*_NARROWING, count + 1)[1:-1]]).astype(np.float32)
    # Multiples of the golden ratio spread evenly over the shifts, whatever the count.
    shifts = (_SHIFT * (2 * (np.arange(count) * 0.618034 % 1) - 1)).astype(np.float32)
    scales = grid.storable(nearest.scales[..., None] * (1 - narrowing / grid.top))
    middle = (jnp.minimum(groups.min(-1), 0) + jnp.maximum(groups.max(-1), 0))[..., None] / 2
    moved = jnp.clip(jnp.round(grid.top / 2 - middle / scales + shifts), 0, grid.top)
    return scales, jnp.where((np.arange(count) == 0) | grid.symmetric, nearest.zero_points[..., None], moved)


def round_groups_in_metric(
    groups: Float[Array, "*rows group_size"],
    lower: Float[Array, "*rows group_size group_size"],
    grid: Grid,
    count: int,
    kernels: str = "xla",
) -> Rounded:
    """Makes |error @ lower| small, by feeding each weight's error to those before it in its group.

    The grid has to be fixed before that, so the pass is run on `count` grids at once, and each group keeps its best.
    """
    scales, zero_points = _candidate_grids(groups, grid, count)
    run_pass = kernel_pass if kernels == "pallas" and grid.group_size <= WIDEST_GROUP else looped_pass
    codes, cost = run_pass(groups, lower, scales, zero_points, grid.top)
    best = jnp.arange(count) == cost.argmin(-1)[..., None]
    codes, scales, zero_points = (jnp.where(best, array, 0).sum(-1) for array in (codes, scales, zero_points))
    return Rounded(jnp.moveaxis(codes, 0, -1), scales, zero_points)


def looped_pass(groups: Array, lower: Array, scales: Array, zero_points: Array, top: int) -> tuple[Array, Array]:
    inverse, size = 1 / scales, groups.shape[-1]
    pivots = jnp.diagonal(lower, axis1=-2, axis2=-1)
    # By the weight that is rounded, and then by the weight that it feeds. The candidates go last, to be contiguous.
    spreading = jnp.moveaxis(lower / pivots[..., None, :], (-2, -1), (0, 1))[..., None]
    weights, pivots = (jnp.moveaxis(array, -1, 0)[..., None] for array in (groups, pivots))

    def round_column(state: tuple[Array, Array], column: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (fed_back, cost), (index, weight, spread, pivot) = state, column
        target = weight + fed_back[index]
        codes = jnp.clip(jnp.round(target * inverse + zero_points), 0, top)
        values = (codes - zero_points) * scales
        return (fed_back + (weight - values) * spread, cost + jnp.square((target - values) * pivot)), codes

    start = jnp.zeros((size, *scales.shape), groups.dtype), jnp.zeros_like(scales)
    (_, cost), codes = jax.lax.scan(round_column, start, (jnp.arange(size), weights, spreading, pivots), reverse=True)
    return codes, cost
