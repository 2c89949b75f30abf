"""Master weights: the float32 values that QAD trains, and the quantized weights that they round to.

Weights and zero points are measured in quantization steps, and scales and norm gains by their logarithm. So one
learning rate suits every layer.
"""

from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from ..formats import ROTATION_BLOCK, NumberFormat
from ..joined import JoinedFormat
from ..quant.codes import nearest_code, storable_scale, storable_zero_point
from ..quant.grid import Rounded
from ..quant.rotation import Signs, unrotate

# The share of its rounding interval over which a master weight starts. It is below 1 so that gradient noise alone
# changes no code at first.
_SPREAD = 0.9


class Rates(NamedTuple):
    """A learning rate for each kind of parameter. Zero means that it is not trained."""

    weights: float
    scales: float
    zero_points: float
    norms: float


class MasterMatrix(NamedTuple):
    """A matrix's trained values, in float32. A part that is not trained is an integer array, with no optimizer state.

    The field names are keys in stored checkpoints.
    """

    # The code minus the zero point. Changing a zero point then moves only the ends of the grid, and not the weights.
    # With a float offset or a table of levels, it is the number of the level, counted from the lowest.
    weights: Float[Array, "*rows groups group_size"]
    # The logarithm of each scale over its starting value.
    log_gains: Float[Array, "*rows groups"]
    zero_points: Float[Array, "*rows groups"]


class FrozenMatrix(eqx.Module):
    """The parts of a matrix that training does not change. `scales` are the starting scales."""

    scales: Float[Array, "*rows groups"]
    # Fixed random bits, added to each scale before it is truncated to the stored precision.
    dither: UInt32[Array, "*rows groups"]
    signs: Signs
    format: NumberFormat = eqx.field(static=True)


class FrozenJoined(eqx.Module):
    """A matrix whose parts have grids of their own. Its master weights are a list, with a `MasterMatrix` for each."""

    parts: list[FrozenMatrix]
    format: JoinedFormat = eqx.field(static=True)


class FrozenNorm(eqx.Module):
    """A norm's starting scales. Its master weights are the logarithm of each channel's gain over its starting gain."""

    scales: Float[Array, " channels"]
    offset: float = eqx.field(static=True)


type Frozen = FrozenMatrix | FrozenJoined | FrozenNorm


def _dropped_bits(format: NumberFormat) -> int:
    """How many bits of a float32 mantissa a stored scale lacks."""
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(format.scale_dtype).nmant


def _counts_levels(format: NumberFormat) -> bool:
    """Whether a master weight is the number of its level, because code minus zero point does not go in whole steps."""
    return format.float_offset or bool(format.levels)


def _level_numbers(codes: Array, format: NumberFormat) -> Array:
    if not format.levels:
        return codes.astype(jnp.int16)
    return sum(((codes >= code).astype(jnp.int16) for code in format.codes[1:]), jnp.zeros_like(codes, jnp.int16))


def _codes_of_levels(numbers: Array, format: NumberFormat) -> Array:
    """Rounds the levels' numbers, and undoes `_level_numbers`."""
    if not format.levels:
        return nearest_code(numbers, format)
    steps = ((numbers > index + 0.5) * float(high - low) for index, (low, high) in enumerate(pairwise(format.codes)))
    return sum(steps, jnp.full_like(numbers, format.codes[0]))


def initial_master(
    rounded: Rounded, signs: Signs, seed: Array, *, format: NumberFormat, rates: Rates
) -> tuple[MasterMatrix, FrozenMatrix]:
    """Starts each master weight at a random place in the interval that rounds to its code.

    If they started in the middle, all weights whose gradients share a sign would cross to the next code in the same
    update, and overshoot by far. Spread out, a few cross at a time, and the next gradient can respond.
    """
    keys = jax.random.split(reduce(jax.random.fold_in, seed, jax.random.key(0)), 3)

    def spread(values: Array, rate: float, key: Array) -> Array:
        if rate == 0:
            return values.astype(jnp.int8 if format.bits <= 4 and not format.levels else jnp.int16)
        offsets = jax.random.uniform(key, values.shape, out_sharding=jax.typeof(values).sharding) - 0.5
        return values + _SPREAD * offsets

    codes, scales, zero_points = rounded
    steps = (
        _level_numbers(codes, format) if _counts_levels(format) else codes.astype(jnp.int16) - zero_points[..., None]
    )
    weights = spread(steps, rates.weights, keys[0])
    if not format.float_offset:
        zero_points = spread(zero_points, 0 if format.symmetric else rates.zero_points, keys[1])
    noise = jax.random.bits(keys[2], scales.shape, jnp.uint32, out_sharding=jax.typeof(scales).sharding)
    frozen = FrozenMatrix(scales, noise % 2 ** _dropped_bits(format), signs, format)
    return MasterMatrix(weights, jnp.zeros_like(scales), zero_points), frozen


def _straight_through(value: Array, surrogate: Array) -> Array:
    """`value` in the forward pass, with the gradient of `surrogate`."""
    return jax.lax.stop_gradient(value) + (surrogate - jax.lax.stop_gradient(surrogate))


def storable_scales(scales: Array, frozen: FrozenMatrix) -> Array:
    """Rounds scales to the stored precision with the dither, so that the rounding is unbiased.

    Training moves most scales by less than half the gap between bfloat16 values, which rounding to nearest would undo.
    """
    bits, dropped = jax.lax.bitcast_convert_type(scales, jnp.uint32), _dropped_bits(frozen.format)
    truncated = jax.lax.bitcast_convert_type((bits + frozen.dither) >> dropped << dropped, jnp.float32)
    # A float16 that is subnormal has fewer bits still.
    return storable_scale(truncated, frozen.format) if frozen.format.scale_dtype == "float16" else truncated


def round_master(master: MasterMatrix, frozen: FrozenMatrix) -> Rounded:
    """Exactly the codes, scales and zero points that would be stored, with straight-through gradients."""
    weights, log_gains, zero_points = (array.astype(jnp.float32) for array in master)
    if frozen.format.multiplier_bits:
        # These scales and offsets are small multiples of a unit, and no update is as large as the step to the next.
        log_gains, zero_points = jax.lax.stop_gradient((log_gains, zero_points))
    format, scales = frozen.format, frozen.scales * jnp.exp(log_gains)
    stored_scales = storable_scales(jax.lax.stop_gradient(scales), frozen)
    if not format.symmetric:
        zero_points = _straight_through(storable_zero_point(zero_points, stored_scales, format), zero_points)
    if _counts_levels(format):
        mean_step = (format.codes[-1] - format.codes[0]) / (len(format.codes) - 1)
        codes = _straight_through(_codes_of_levels(weights, format), mean_step * weights)
    else:
        unclipped = jnp.round(weights) + zero_points[..., None]
        codes = jnp.clip(unclipped, format.codes[0], format.codes[-1])
        # A zero point gets gradient only from the weights that are clipped at an end of the grid.
        codes = _straight_through(codes, weights + jnp.where(codes == unclipped, zero_points[..., None], 0))
    return Rounded(codes, _straight_through(stored_scales, scales), zero_points)


def effective_weights(master: Any, frozen: Frozen) -> Array:
    """A matrix's dense float32 weights with the rotation undone, or a norm's scales, as the student uses them."""
    if isinstance(frozen, FrozenNorm):
        return frozen.scales + (frozen.scales + frozen.offset) * jnp.expm1(master)
    if isinstance(frozen, FrozenJoined):
        return jnp.concatenate(list(map(effective_weights, master, frozen.parts)))
    values = round_master(master, frozen).values()
    matrix = values.reshape(*values.shape[:-2], -1)
    sharding = jax.typeof(matrix).sharding
    if frozen.signs.output is None or sharding.shard_shape(matrix.shape)[0] % ROTATION_BLOCK == 0:
        return unrotate(matrix, frozen.signs)
    # A block of the rotation spans two devices, so gather the matrix first.
    gathered = jax.sharding.reshard(matrix, sharding.update(spec=jax.P(None, None)))
    return cast(Array, jax.sharding.reshard(unrotate(gathered, frozen.signs), sharding))


def apply_update(master: Any, direction: Any, frozen: Frozen, rates: Rates) -> Any:
    """Moves the master weights against Adam's `direction`, which is None for the parts that are not trained."""
    if isinstance(frozen, FrozenNorm):
        return master - rates.norms * direction
    if isinstance(frozen, FrozenJoined):
        return [apply_update(*each, rates) for each in zip(master, direction, frozen.parts, strict=True)]
    weights, log_gains, zero_points = master
    # Values are clipped to just outside the grid, since one that drifted far would take as long to come back. If the
    # zero points are trained, a weight may go one step further, where it is clipped and so pulls at its zero point.
    format, margin = frozen.format, 0.499
    if direction.zero_points is not None:
        zero_points = zero_points - rates.zero_points * direction.zero_points
        if not format.float_offset:
            zero_points = jnp.clip(zero_points, -margin, format.max_code + margin)
            margin += 0.5
    if direction.weights is not None:
        lowest = (
            0 if _counts_levels(format) else format.codes[0] - jnp.round(zero_points.astype(jnp.float32))[..., None]
        )
        weights = weights - rates.weights * direction.weights
        weights = jnp.clip(weights, lowest - margin, lowest + len(format.codes) - 1 + margin)
    return MasterMatrix(weights, log_gains - rates.scales * direction.log_gains, zero_points)
