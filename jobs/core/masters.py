"""What QAD trains, and the weights that it stands for. All is free of units, so one rate suits every layer."""

from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from .grid import Grid, Rounded
from .rotation import BLOCK_SIZE, Signs, unrotate
from .steps import step

# Short of the whole interval, so that a gradient's noise alone moves no code at first.
_SPREAD = 0.9


class Rates(NamedTuple):
    weights: Any
    scales: Any
    zero_points: Any
    norms: Any


class Master(NamedTuple):
    """A matrix's trained values, in float32. Those that are not trained are integers, and take no optimizer state."""

    # In quantization steps from zero, so that a new zero point moves the ends of the grid and leaves the rest.
    weights: Float[Array, "*rows groups group_size"]
    # The logarithm of each scale over its starting value.
    log_gains: Float[Array, "*rows groups"]
    zero_points: Float[Array, "*rows groups"]


class Frozen(eqx.Module):
    scales: Float[Array, "*rows groups"]
    # Added below the stored precision of each scale before it is cut off.
    dither: UInt32[Array, "*rows groups"]
    signs: Signs
    grid: Grid = eqx.field(static=True)


class FrozenNorm(eqx.Module):
    """A norm's master is the logarithm of each channel's gain over its starting value."""

    scales: Float[Array, " channels"]
    offset: float = eqx.field(static=True)


def _dropped_bits(grid: Grid) -> int:
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(grid.scale_dtype).nmant


@step(static_argnames=("grid", "rates"))
def initial_master(rounded: Rounded, signs: Signs, seed: Array, *, grid: Grid, rates: Rates) -> tuple[Master, Frozen]:
    """Puts each master weight at a random place in the interval that rounds to its code.

    From the middle of their intervals, all the weights that share a gradient's sign would cross to the next code in
    one step, and overshoot by far. Spread out, a few cross at a time, and the next gradient answers.
    """
    keys = jax.random.split(reduce(jax.random.fold_in, seed, jax.random.key(0)), 3)

    def spread(values: Array, rate: float, key: Array) -> Array:
        if rate == 0:
            return values.astype(jnp.int8 if grid.bits == 4 else jnp.int16)
        offsets = jax.random.uniform(key, values.shape, out_sharding=jax.typeof(values).sharding) - 0.5
        return values + _SPREAD * offsets

    codes, scales, zero_points = rounded
    weights = spread(codes.astype(jnp.int16) - zero_points[..., None], rates.weights, keys[0])
    zero_points = spread(zero_points, 0 if grid.symmetric else rates.zero_points, keys[1])
    noise = jax.random.bits(keys[2], scales.shape, jnp.uint32, out_sharding=jax.typeof(scales).sharding)
    frozen = Frozen(scales, noise % 2 ** _dropped_bits(grid), signs, grid)
    return Master(weights, jnp.zeros_like(scales), zero_points), frozen


def _straight_through(value: Array, like: Array) -> Array:
    return jax.lax.stop_gradient(value) + (like - jax.lax.stop_gradient(like))


def storable_scales(scales: Array, frozen: Frozen) -> Array:
    """Rounds to the stored type so that each is right on average.

    Training moves most scales by less than half a step of bfloat16, and rounding to nearest would undo all of that.
    """
    bits, dropped = jax.lax.bitcast_convert_type(scales, jnp.uint32), _dropped_bits(frozen.grid)
    return jax.lax.bitcast_convert_type((bits + frozen.dither) >> dropped << dropped, jnp.float32)


def round_master(master: Master, frozen: Frozen) -> Rounded:
    """Exactly what would be stored, with the gradients of the unrounded values."""
    weights, log_gains, zero_points = (array.astype(jnp.float32) for array in master)
    scales = frozen.scales * jnp.exp(log_gains)
    zero_points = _straight_through(jnp.clip(jnp.round(zero_points), 0, frozen.grid.top), zero_points)
    wanted = jnp.round(weights) + zero_points[..., None]
    codes = jnp.clip(wanted, 0, frozen.grid.top)
    # A zero point matters only to the weights that the end of the grid holds back.
    codes = _straight_through(codes, weights + jnp.where(codes == wanted, zero_points[..., None], 0))
    return Rounded(
        codes, _straight_through(storable_scales(jax.lax.stop_gradient(scales), frozen), scales), zero_points
    )


def dense(master: Any, frozen: Frozen | FrozenNorm) -> Array:
    """In float32, and with the rotation undone, so that the student is a plain model."""
    if isinstance(frozen, FrozenNorm):
        return frozen.scales + (frozen.scales + frozen.offset) * jnp.expm1(master)
    values = round_master(master, frozen).values()
    matrix = values.reshape(*values.shape[:-2], -1)
    sharding = jax.typeof(matrix).sharding
    if frozen.signs.output is None or sharding.shard_shape(matrix.shape)[0] % BLOCK_SIZE == 0:
        return unrotate(matrix, frozen.signs)
    # A block of the rotation lies on two devices.
    whole = jax.sharding.reshard(matrix, sharding.update(spec=jax.P(None, None)))
    return jax.sharding.reshard(unrotate(whole, frozen.signs), sharding)


def descend(master: Any, direction: Any, frozen: Frozen | FrozenNorm, rates: Rates) -> Any:
    if isinstance(frozen, FrozenNorm):
        return master - rates.norms * direction
    weights, log_gains, zero_points = master
    # A value that drifted far off the grid would take as long to come back. One step off, it pulls at the zero point.
    beyond = 0.499
    if direction.zero_points is not None:
        zero_points = jnp.clip(
            zero_points - rates.zero_points * direction.zero_points, -beyond, frozen.grid.top + beyond
        )
        beyond += 0.5
    if direction.weights is not None:
        lowest = -jnp.round(zero_points.astype(jnp.float32))[..., None]
        weights = weights - rates.weights * direction.weights
        weights = jnp.clip(weights, lowest - beyond, lowest + frozen.grid.top + beyond)
    return Master(weights, log_gains - rates.scales * direction.log_gains, zero_points)
