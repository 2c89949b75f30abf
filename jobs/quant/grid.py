"""Choosing a grid for each group of weights, and rounding to it. A grid is one scale and one zero point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..formats import SUPER_BLOCK, NumberFormat
from .codes import UNIT_DTYPE, Units, nearest_code, storable, storable_scale, storable_zero_point
from .grid_kernel import WIDEST_GROUP, kernel_pass

# The candidate grids are narrower than the min-max grid by between these numbers of quantization steps, and are shifted
# by up to _SHIFT steps. Below 4 bits a step is so much of the grid that the numbers shrink, by this power of its steps.
_NARROWING = (-1.5, 3.5)
_NARROWING_POWER = 0.7
_SHIFT = 0.25
# The same two for a float offset, which can put a grid anywhere. A whole zero point needs spare width to shift into.
_FREE_NARROWING = (-0.5, 3.0)
_FREE_SHIFT = 0.5
# With signed scales, one candidate in this many has the other sign than the min-max grid.
_CANDIDATES_PER_FLIP = 3


class Rounded(NamedTuple):
    """A quantized matrix before packing. Codes are whole, and so are zero points unless there is a float offset.

    It holds JAX arrays, or numpy arrays once it is on the host. The field names are keys in stored checkpoints.
    """

    codes: Float[Array, "*rows groups group_size"]
    scales: Float[Array, "*rows groups"]
    zero_points: Float[Array, "*rows groups"]

    def values(self) -> Float[Array, "*rows groups group_size"]:
        """The weights that the codes stand for."""
        return (self.codes.astype(self.scales.dtype) - self.zero_points[..., None]) * self.scales[..., None]

    def stored(self, format: NumberFormat) -> "Rounded":
        """The same, with codes and whole zero points as bytes."""
        return Rounded(self.codes.astype(jnp.uint8), self.scales, self.zero_points.astype(zero_point_dtype(format)))


def zero_point_dtype(format: NumberFormat) -> np.dtype:
    return np.dtype(np.float32 if format.float_offset else np.uint8)


def _min_max_grids(groups: Float[Array, "*rows group_size"], format: NumberFormat) -> tuple[Array, Array]:
    """Each group's scale before it is stored, and its lowest weight, or zero if that is lower.

    With signed scales, the weight that is furthest from zero gets the lowest level, as in llama.cpp.
    """
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    if not format.symmetric:
        return (high - low) / format.max_code, low
    lowest, highest = format.codes[0] - format.middle_code, format.codes[-1] - format.middle_code
    furthest = jnp.where(high > -low, high, low)
    return furthest / lowest if format.signed_scales else jnp.maximum(high, -low) / highest, low


def units_of(groups: Float[Array, "*rows groups group_size"], format: NumberFormat) -> Units | None:
    """The units with which each super-block can just hold its widest min-max grid. None for a format without units.

    They are fixed before any error is fed back, because a super-block's groups are not rounded together.
    """
    if not format.multiplier_bits:
        return None
    count = SUPER_BLOCK // format.group_size

    def unit(values: Array) -> Array:
        largest = jnp.abs(values).reshape(*values.shape[:-1], -1, count).max(-1)
        return jnp.repeat(storable(largest / format.largest_multiplier, UNIT_DTYPE), count, axis=-1)

    return Units(*map(unit, _min_max_grids(groups, format)))


def round_groups(
    groups: Float[Array, "*rows groups group_size"], format: NumberFormat, units: Units | None = None
) -> Rounded:
    """Rounds to nearest on lalamo's min-max grid, widened to include zero so that the zero point is a valid code.

    `units` are needed if the format has them and `groups` are not whole rows.
    """
    units = units or units_of(groups, format)
    scales, low = _min_max_grids(groups, format)
    scales = storable_scale(scales, format, units)
    if format.symmetric:
        zero_points = jnp.full_like(scales, format.middle_code)
    else:
        zero_points = storable_zero_point(-low / scales, scales, format, units)
    return Rounded(nearest_code(groups / scales[..., None] + zero_points[..., None], format), scales, zero_points)


def _candidate_grids(
    groups: Float[Array, "*rows group_size"], format: NumberFormat, count: int, units: Units | None
) -> tuple[Array, Array]:
    """`count` scales and zero points for each group, along a new last axis. The first pair is the min-max grid."""
    nearest, numbers = round_groups(groups, format, units), np.arange(count)
    units = jax.tree.map(lambda unit: unit[..., None], units)
    bounds, shift = (_FREE_NARROWING, _FREE_SHIFT) if format.float_offset else (_NARROWING, _SHIFT)
    narrowing = np.concatenate([[0], np.linspace(*bounds, count + 1)[1:-1]]).astype(np.float32)
    factors = 1 - narrowing * min(1.0, (format.max_code / 15) ** _NARROWING_POWER) / format.max_code
    if format.signed_scales:
        factors[_CANDIDATES_PER_FLIP - 1 :: _CANDIDATES_PER_FLIP] *= -1
    scales = storable_scale(nearest.scales[..., None] * factors, format, units)
    # Multiples of the golden ratio spread evenly over the shifts, whatever the count.
    shifts = (shift * (2 * (numbers * 0.618034 % 1) - 1)).astype(np.float32)
    middle = (jnp.minimum(groups.min(-1), 0) + jnp.maximum(groups.max(-1), 0))[..., None] / 2
    moved = storable_zero_point(format.max_code / 2 - middle / scales + shifts, scales, format, units)
    return scales, jnp.where((numbers == 0) | format.symmetric, nearest.zero_points[..., None], moved)


def least_squared_errors(groups: Float[Array, "*rows group_size"], format: NumberFormat, count: int) -> Array:
    """Each group's summed squared error when it is rounded to nearest on the best of `count` candidate grids."""
    grids = _candidate_grids(groups, format, count, units_of(groups, format))
    scales, zero_points = (array[..., None] for array in grids)
    weights = groups[..., None, :]
    values = (nearest_code(weights / scales + zero_points, format) - zero_points) * scales
    return jnp.square(weights - values).sum(-1).min(-1)


def round_groups_in_metric(
    groups: Float[Array, "*rows group_size"],
    lower: Float[Array, "*rows group_size group_size"],
    format: NumberFormat,
    count: int,
    kernels: str = "xla",
    units: Units | None = None,
) -> Rounded:
    """Rounds each group so that |error @ lower| is small, feeding each weight's error to the weights before it.

    The grid must be fixed before the errors are fed back. So this rounds on `count` candidate grids at once, and each
    group keeps the best one.
    """
    scales, zero_points = _candidate_grids(groups, format, count, units or units_of(groups, format))
    run_pass = kernel_pass if kernels == "pallas" and format.group_size <= WIDEST_GROUP else looped_pass
    codes, cost = run_pass(groups, lower, scales, zero_points, format)
    best = jnp.arange(count) == cost.argmin(-1)[..., None]
    codes, scales, zero_points = (jnp.where(best, array, 0).sum(-1) for array in (codes, scales, zero_points))
    rounded = Rounded(jnp.moveaxis(codes, 0, -1), scales, zero_points)
    return (
        _with_fitted_grid(rounded, groups, lower, format)
        if format.float_offset and not format.multiplier_bits
        else rounded
    )


def _with_fitted_grid(rounded: Rounded, groups: Array, lower: Array, format: NumberFormat) -> Rounded:
    """Keeps the codes, and solves for each group's scale and float offset by least squares, where that helps."""

    def in_metric(rows: Array) -> Array:
        return (rows[..., None] * lower).sum(-2)

    def dot(left: Array, right: Array) -> Array:
        return (left * right).sum(-1)

    weights, codes, ones = map(in_metric, (groups, rounded.codes, jnp.ones_like(groups)))
    # The part of the codes that a change of the offset cannot stand in for.
    spread = codes - (dot(codes, ones) / dot(ones, ones))[..., None] * ones
    scales = storable_scale(dot(weights, spread) / dot(spread, spread), format)
    offsets = dot(weights - scales[..., None] * codes, ones) / dot(ones, ones)
    zero_points = storable_zero_point(-offsets / scales, scales, format)

    def cost(scales: Array, zero_points: Array) -> Array:
        return jnp.square(weights - scales[..., None] * (codes - zero_points[..., None] * ones)).sum(-1)

    # A group whose codes are all equal has no such solution, and is left as it is.
    is_better = (cost(scales, zero_points) < cost(rounded.scales, rounded.zero_points)) & (scales > rounded.scales / 2)
    return Rounded(
        rounded.codes,
        jnp.where(is_better, scales, rounded.scales),
        jnp.where(is_better, zero_points, rounded.zero_points),
    )


def looped_pass(
    groups: Array, lower: Array, scales: Array, zero_points: Array, format: NumberFormat
) -> tuple[Array, Array]:
    """Rounds each group from its last weight to its first, on every candidate grid. Returns the codes and costs."""
    inverse, size = 1 / scales, groups.shape[-1]
    pivots = jnp.diagonal(lower, axis1=-2, axis2=-1)
    # Axis 0 is the weight being rounded, and axis 1 the weight that gets its error. Candidates go last, to be
    # contiguous.
    spreading = jnp.moveaxis(lower / pivots[..., None, :], (-2, -1), (0, 1))[..., None]
    weights, pivots = (jnp.moveaxis(array, -1, 0)[..., None] for array in (groups, pivots))

    def round_column(state: tuple[Array, Array], column: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (fed_back, cost), (index, weight, spread, pivot) = state, column
        target = weight + fed_back[index]
        codes = nearest_code(target * inverse + zero_points, format)
        values = (codes - zero_points) * scales
        return (fed_back + (weight - values) * spread, cost + jnp.square((target - values) * pivot)), codes

    start = jnp.zeros((size, *scales.shape), groups.dtype), jnp.zeros_like(scales)
    (_, cost), codes = jax.lax.scan(round_column, start, (jnp.arange(size), weights, spreading, pivots), reverse=True)
    return codes, cost
