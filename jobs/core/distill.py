"""The QAD step: float32 master weights, straight-through rounding, and Adam on the KL to the teacher."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder
from lalamo.weight_matrix import FullPrecisionMatrix, FullPrecisionSpec

from .forward import activation_dtype, hidden_states, log_probabilities, map_chunks, predicting
from .grid import Grid, Rounded
from .loss import top_k_kl
from .model import LayerPath, with_layers
from .packing import Signs
from .rotation import hadamard
from .teacher import Targets

_ADAM: Any = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-12)
# Short of the whole interval, so that a gradient's noise alone moves no code at first.
_SPREAD = 0.98


class Master(NamedTuple):
    """A layer's trained values. Both are free of units, so one learning rate suits every layer of every model."""

    # The weights, measured in quantization steps from the bottom of the grid.
    codes: Float[Array, "outputs groups group_size"]
    # The logarithm of each scale over its starting value.
    log_gains: Float[Array, "outputs groups"]


class Frozen(eqx.Module):
    scales: Float[Array, "outputs groups"]
    zero_points: Float[Array, "outputs groups"]
    signs: Signs | None
    grid: Grid = eqx.field(static=True)
    is_sharded: bool = eqx.field(static=True)


class TrainState(NamedTuple):
    masters: dict[LayerPath, Master]
    moments: Any


class Batch(NamedTuple):
    tokens: Int[Array, "batch tokens"]
    lengths: Int[Array, " batch"]
    targets: Targets


@dataclass(frozen=True)
class Schedule:
    steps: int
    code_rate: float
    scale_rate: float

    def rates(self, step: int) -> tuple[float, float]:
        """A linear warm-up over the first tenth, then a linear decay towards zero."""
        warmup = max(1, self.steps // 10)
        factor = min((step + 1) / warmup, (self.steps - step) / (self.steps - warmup + 1))
        return factor * self.code_rate, factor * self.scale_rate


class _RotatedMatrix(FullPrecisionMatrix):
    """Computes what lalamo's `HybridMatrix` does, from weights that were dequantized in float32."""

    signs: Signs | None = eqx.field(kw_only=True)

    def dot(self, vector: Array, **options: Any) -> Array:
        if self.signs is None:
            return super().dot(vector, **options)
        result = super().dot(hadamard(vector * self.signs.input.astype(vector.dtype)), **options)
        return hadamard(result) * self.signs.output.astype(vector.dtype)


def initial_master(rounded: Rounded, seed: int) -> Master:
    """Puts each master weight at a random place in the interval that rounds to its code.

    From the middle of their intervals, all the weights that share a gradient's sign would cross to the next code in
    one step, and overshoot by far. Spread out, a few cross at a time, and the next gradient answers.
    """
    offsets = np.random.default_rng(seed).random(rounded.codes.shape, np.float32) - np.float32(0.5)
    masters: Any = rounded.codes + offsets * np.float32(_SPREAD), np.zeros_like(rounded.scales)
    return Master(*masters)


def storable_scales(scales: np.ndarray, grid: Grid, seed: int) -> np.ndarray:
    """Rounds float32 scales to their stored type at random, so that each is right on average.

    Training moves most scales by less than half a step of bfloat16, and rounding to nearest would undo all of that.
    """
    dropped = jnp.finfo(jnp.float32).nmant - jnp.finfo(grid.scale_dtype).nmant
    noise = np.random.default_rng([seed, 1]).integers(2**dropped, size=scales.shape, dtype=np.uint32)
    return ((scales.view(np.uint32) + noise) >> dropped << dropped).view(np.float32)


@jax.jit
def round_master(master: Master, frozen: Frozen) -> Rounded:
    """Straight-through: the codes are rounded, and have the gradient of the master weights."""
    fixed = jax.lax.stop_gradient(master.codes)
    codes = jnp.clip(jnp.round(fixed), 0, frozen.grid.top) + (master.codes - fixed)
    return Rounded(codes, frozen.scales * jnp.exp(master.log_gains), frozen.zero_points)


def student(decoder: Decoder, masters: Mapping[LayerPath, Master], frozen: Mapping[LayerPath, Frozen]) -> Decoder:
    def matrix(master: Master, layer: Frozen) -> _RotatedMatrix:
        weights = round_master(master, layer).values().reshape(len(master.codes), -1)
        return _RotatedMatrix(
            spec=FullPrecisionSpec(),
            sharding_config=decoder.sharding_config,
            is_sharded=layer.is_sharded,
            weights=weights.astype(activation_dtype()),
            signs=layer.signs,
        )

    return with_layers(decoder, {path: matrix(masters[path], frozen[path]) for path in masters})


@partial(jax.jit, donate_argnames="masters")
def initial_state(masters: dict[LayerPath, Master]) -> TrainState:
    return TrainState(masters, _ADAM.init(masters))


@partial(jax.jit, donate_argnames="state")
def train_step(
    decoder: Decoder,
    frozen: dict[LayerPath, Frozen],
    state: TrainState,
    batch: Batch,
    code_rate: Float[Array, ""] | float,
    scale_rate: Float[Array, ""] | float,
) -> tuple[TrainState, Float[Array, ""]]:
    """Returns the new state and the batch's mean KL, which is NaN if any gradient is not finite."""

    def loss(masters: dict[LayerPath, Master]) -> Array:
        model = student(decoder, masters, frozen)
        divergences = map_chunks(
            lambda hidden, targets: top_k_kl(log_probabilities(model, hidden), targets),
            hidden_states(model, batch.tokens),
            batch.targets,
        )
        counted = predicting(batch.tokens, batch.lengths)
        return jnp.where(counted, divergences, 0).sum() / counted.sum()

    value, gradients = jax.value_and_grad(loss)(state.masters)
    directions, moments = _ADAM.update(gradients, state.moments)

    def descend(master: Master, direction: Master, grid: Grid) -> Master:
        # A master weight that drifted far off the grid would take as long to come back.
        codes = jnp.clip(master.codes - code_rate * direction.codes, -0.5, grid.top + 0.5)
        return Master(codes, master.log_gains - scale_rate * direction.log_gains)

    masters = {path: descend(state.masters[path], directions[path], frozen[path].grid) for path in frozen}
    # A gain's gradient sums over its group's weights, so it is not finite if any of theirs is not.
    finite = jnp.stack([jnp.isfinite(gradient.log_gains).all() for gradient in gradients.values()]).all()
    return TrainState(masters, moments), jnp.where(finite, value, jnp.nan)
