"""The values that a grid can store: its codes, and its scales and offsets in their stored precision."""

from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..formats import NumberFormat

UNIT_DTYPE = "float16"

_SMALLEST_SCALE = 1e-20


class Units(NamedTuple):
    """For each group of a format with `multiplier_bits`, what its scale and its offset are whole multiples of."""

    scale: Array
    offset: Array


def nearest_code(position: Array, format: NumberFormat) -> Array:
    """The code that is nearest to weight / scale + zero point. It uses only operations that a Pallas kernel has."""
    codes = format.codes
    if not format.levels:
        return jnp.minimum(jnp.maximum(jnp.round(position), float(codes[0])), float(codes[-1]))
    passed = (
        (position > (below + above) / 2).astype(position.dtype) * float(above - below)
        for below, above in pairwise(codes)
    )
    return sum(passed, next(passed) + float(codes[0]))


def storable(values: Array, dtype: str) -> Array:
    """Rounds float32 scales or offsets to the stored precision."""
    # XLA may optimize away a cast to the stored dtype and back.
    stored = jnp.finfo(dtype)
    rounded = jax.lax.reduce_precision(values, stored.nexp, stored.nmant)
    if stored.nexp == jnp.finfo(jnp.float32).nexp:
        return rounded
    # `reduce_precision` gives zero below the smallest normal number, and in float16 many scales are that small.
    step = float(stored.smallest_subnormal)
    return jnp.where(jnp.abs(values) < float(stored.tiny), jnp.round(values / step) * step, rounded)


def storable_scale(scales: Array, format: NumberFormat, units: Units | None = None) -> Array:
    """A scale in the stored precision that is not zero, so that codes are chosen against the scale really used."""
    sizes = jnp.abs(scales) if format.signed_scales else scales
    if units is None:
        smallest = max(_SMALLEST_SCALE, float(jnp.finfo(format.scale_dtype).smallest_subnormal))
        sizes = storable(jnp.maximum(sizes, smallest), format.scale_dtype)
    else:
        sizes = _multiple(sizes, units.scale, 1, format)
    return jnp.where(scales < 0, -1, 1) * sizes if format.signed_scales else sizes


def storable_zero_point(zero_points: Array, scales: Array, format: NumberFormat, units: Units | None = None) -> Array:
    """The nearest zero point that an asymmetric grid can store. With a float offset it need not be whole."""
    if units is not None:
        return _multiple(zero_points * scales, units.offset, 0, format) / scales
    if format.float_offset:
        return storable(zero_points * scales, format.scale_dtype) / scales
    return jnp.clip(jnp.round(zero_points), 0, format.max_code)


def _multiple(values: Array, unit: Array, least: int, format: NumberFormat) -> Array:
    # A super-block of zeros, or of padding, has no unit of its own.
    unit = jnp.maximum(unit, float(jnp.finfo(UNIT_DTYPE).smallest_subnormal))
    return unit * jnp.clip(jnp.round(values / unit), least, format.largest_multiplier)
