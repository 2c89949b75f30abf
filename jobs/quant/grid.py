"""Choosing a grid for each group of weights, and rounding to it. A grid is one scale and one zero point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..formats import NumberFormat
from .grid_kernel import WIDEST_GROUP, kernel_pass

# The candidate grids are narrower than the min-max grid by between these numbers of quantization steps, and are shifted
# by up to _SHIFT steps.
_NARROWING = (-1.5, 3.5)
_SHIFT = 0.25
_SMALLEST_SCALE = 1e-20


def _storable(scales: Array, format: NumberFormat) -> Array:
    """Rounds float32 scales to the stored precision, so that codes are chosen against the scales really used."""
    # XLA may optimize away a cast to the stored dtype and back.
    stored = jnp.finfo(format.scale_dtype)
    return jax.lax.reduce_precision(jnp.maximum(scales, _SMALLEST_SCALE), stored.nexp, stored.nmant)


class Rounded(NamedTuple):
    """A quantized matrix before packing. Codes and zero points are whole numbers, whatever their dtype.

    It holds JAX arrays, or numpy arrays once it is on the host. The field names are keys in stored checkpoints.
    """

    codes: Float[Array, "*rows groups group_size"]
    scales: Float[Array, "*rows groups"]
    zero_points: Float[Array, "*rows groups"]

    def values(self) -> Float[Array, "*rows groups group_size"]:
        """The weights that the codes stand for."""
        return (self.codes.astype(self.scales.dtype) - self.zero_points[..., None]) * self.scales[..., None]

    def stored(self) -> "Rounded":
        """The same, with codes and zero points as bytes."""
        return Rounded(self.codes.astype(jnp.uint8), self.scales, self.zero_points.astype(jnp.uint8))


def round_groups(groups: Float[Array, "*rows groups group_size"], format: NumberFormat) -> Rounded:
    """Rounds to nearest on lalamo's min-max grid, widened to include zero so that the zero point is a valid code."""
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    if format.symmetric:
        scales = _storable(jnp.maximum(high, -low) / (format.max_code // 2), format)
        zero_points = jnp.full_like(scales, format.max_code // 2 + 1)
    else:
        scales = _storable((high - low) / format.max_code, format)
        zero_points = jnp.clip(jnp.round(-low / scales), 0, format.max_code)
    codes = jnp.clip(jnp.round(groups / scales[..., None] + zero_points[..., None]), 0, format.max_code)
    return Rounded(codes, scales, zero_points)


def _candidate_grids(groups: Float[Array, "*rows group_size"], format: NumberFormat, count: int) -> tuple[Array, Array]:
    """`count` scales and zero points for each group, along a new last axis. The first pair is the min-max grid."""
    nearest = round_groups(groups, format)
    narrowing = np.concatenate([[0], np.linspace(*_NARROWING, count + 1)[1:-1]]).astype(np.float32)
    # Multiples of the golden ratio spread evenly over the shifts, whatever the count.
    shifts = (_SHIFT * (2 * (np.arange(count) * 0.618034 % 1) - 1)).astype(np.float32)
    scales = _storable(nearest.scales[..., None] * (1 - narrowing / format.max_code), format)
    middle = (jnp.minimum(groups.min(-1), 0) + jnp.maximum(groups.max(-1), 0))[..., None] / 2
    moved = jnp.clip(jnp.round(format.max_code / 2 - middle / scales + shifts), 0, format.max_code)
    return scales, jnp.where((np.arange(count) == 0) | format.symmetric, nearest.zero_points[..., None], moved)


def round_groups_in_metric(
    groups: Float[Array, "*rows group_size"],
    lower: Float[Array, "*rows group_size group_size"],
    format: NumberFormat,
    count: int,
    kernels: str = "xla",
) -> Rounded:
    """Rounds each group so that |error @ lower| is small, feeding each weight's error to the weights before it.

    The grid must be fixed before the errors are fed back. So this rounds on `count` candidate grids at once, and each
    group keeps the best one.
    """
    scales, zero_points = _candidate_grids(groups, format, count)
    run_pass = kernel_pass if kernels == "pallas" and format.group_size <= WIDEST_GROUP else looped_pass
    codes, cost = run_pass(groups, lower, scales, zero_points, format.max_code)
    best = jnp.arange(count) == cost.argmin(-1)[..., None]
    codes, scales, zero_points = (jnp.where(best, array, 0).sum(-1) for array in (codes, scales, zero_points))
    return Rounded(jnp.moveaxis(codes, 0, -1), scales, zero_points)


def looped_pass(groups: Array, lower: Array, scales: Array, zero_points: Array, max_code: int) -> tuple[Array, Array]:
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
        codes = jnp.clip(jnp.round(target * inverse + zero_points), 0, max_code)
        values = (codes - zero_points) * scales
        return (fed_back + (weight - values) * spread, cost + jnp.square((target - values) * pivot)), codes

    start = jnp.zeros((size, *scales.shape), groups.dtype), jnp.zeros_like(scales)
    (_, cost), codes = jax.lax.scan(round_column, start, (jnp.arange(size), weights, spreading, pivots), reverse=True)
    return codes, cost
