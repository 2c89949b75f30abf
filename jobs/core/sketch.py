"""YAQA's Sketch B of the Fisher matrix: H_I = mean G^T G and H_O = mean G G^T over sequences' weight gradients G."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder
from lalamo.utils.sharding import LogicalAxis
from lalamo.weight_matrix import FullPrecisionMatrix

from .forward import hidden_states, log_probabilities, map_chunks, pick, positions_like, predicting
from .model import LayerPath, linear_layers, with_layers


class Factors(NamedTuple):
    input: Float[Array | np.ndarray, "inputs inputs"]
    output: Float[Array | np.ndarray, "outputs outputs"]


class _Taps(NamedTuple):
    inputs: Float[Array, "batch tokens inputs"]
    output_gradients: Float[Array, "batch tokens outputs"]


# lalamo applies a matrix to one vector, under a vmap over tokens and another over the batch. To see all the vectors,
# each matrix carries unused arrays whose "gradient" is defined as the layer's inputs and output gradients. vmap would
# sum that over the tokens, so `_gather` has a batching rule that stacks them instead.


@jax.custom_batching.custom_vmap
def _gather(vectors: Array, like: Array) -> Array:
    return vectors.astype(like.dtype) if vectors.ndim == like.ndim else jnp.full_like(like, jnp.nan)


@_gather.def_vmap
def _gather_batched(axis_size: int, batched: list[bool], vectors: Array, like: Array) -> tuple[Array, bool]:
    return _gather(vectors, like), False


@jax.custom_vjp
def _tap(taps: _Taps, inputs: Array, outputs: Array) -> Array:
    return outputs


def _tap_backward(saved: tuple[_Taps, Array], gradients: Array) -> tuple[_Taps, None, Array]:
    taps, inputs = saved
    return _Taps(_gather(inputs, taps.inputs), _gather(gradients, taps.output_gradients)), None, gradients


_tap.defvjp(lambda taps, inputs, outputs: (outputs, (taps, inputs)), _tap_backward)


class _TappedMatrix(FullPrecisionMatrix):
    taps: _Taps = eqx.field(kw_only=True)

    def dot(self, vector: Array, **options: Any) -> Array:
        return _tap(self.taps, vector, super().dot(vector, **options))


def sample_labels(
    log_probs: Float[Array, "batch tokens vocabulary"],
    samples: Int[Array, "batch tokens"],
    positions: Int[Array, "batch tokens"],
    seed: Int[Array, ""],
) -> Int[Array, "batch tokens"]:
    """Draws from the model's own softmax. A label depends on its sample and position, not on the batch or shard."""

    def draw(row: Array, sample: Array, position: Array) -> Array:
        return jax.random.categorical(
            jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), sample), position), row
        )

    return jax.vmap(jax.vmap(draw))(jax.lax.stop_gradient(log_probs), samples, positions)


def fisher_loss(
    decoder: Decoder,
    tokens: Int[Array, "batch tokens"],
    lengths: Int[Array, " batch"],
    samples: Int[Array, " batch"],
    seed: Int[Array, ""],
) -> Float[Array, ""]:
    """Summed, because a mean would weight a sequence by the size of its batch."""

    def cross_entropy(hidden: Array, samples: Array, positions: Array) -> Array:
        log_probs = log_probabilities(decoder, hidden)
        return -pick(log_probs, sample_labels(log_probs, samples, positions, seed)[..., None])[..., 0]

    losses = map_chunks(
        cross_entropy, hidden_states(decoder, tokens), jnp.zeros_like(tokens) + samples[:, None], positions_like(tokens)
    )
    return jnp.where(predicting(tokens, lengths), losses, 0).sum()


# Without its argument the result would be on no mesh, and the step would compile twice.
@partial(jax.jit, keep_unused=True)
def empty_sums(decoder: Decoder) -> dict[LayerPath, Factors]:
    def zeros(size: int) -> Array:
        return jnp.zeros((size, size), jnp.float32, out_sharding=_factor_sharding(decoder))

    return {path: Factors(*map(zeros, reversed(matrix.shape))) for path, matrix in linear_layers(decoder).items()}


@partial(jax.jit, donate_argnames="sums")
def sketch_step(
    decoder: Decoder,
    sums: dict[LayerPath, Factors],
    tokens: Int[Array, "batch tokens"],
    lengths: Int[Array, " batch"],
    samples: Int[Array, " batch"],
    seed: Int[Array, ""],
) -> dict[LayerPath, Factors]:
    """Adds one batch to the sums of G^T G and G G^T."""
    layers: dict[LayerPath, Any] = linear_layers(decoder)
    tap_sharding = decoder.sharding_config.resolve_sharding((LogicalAxis.BATCH, None, None))

    def zeros(size: int) -> Array:
        return jnp.zeros((*tokens.shape, size), decoder.embedding.embedding_matrix.dtype, out_sharding=tap_sharding)

    def loss(taps: dict[LayerPath, _Taps]) -> Array:
        tapped = {path: _TappedMatrix(**vars(matrix), taps=taps[path]) for path, matrix in layers.items()}
        return fisher_loss(with_layers(decoder, tapped), tokens, lengths, samples, seed)

    taps = jax.grad(loss)({path: _Taps(*map(zeros, reversed(matrix.shape))) for path, matrix in layers.items()})
    sharding = _factor_sharding(decoder)
    return {path: Factors(*map(jnp.add, sums[path], _outer_products(taps[path], sharding))) for path in layers}


def _factor_sharding(decoder: Decoder) -> jax.NamedSharding:
    return decoder.sharding_config.resolve_sharding((None, None))


def _outer_products(taps: _Taps, sharding: jax.NamedSharding) -> Factors:
    inputs, gradients = (array.astype(jnp.float32) for array in taps)
    (_, tokens, n), m = inputs.shape, gradients.shape[-1]

    def summed(left: Array, right: Array) -> Array:
        return jnp.einsum("bti,btj->ij", left, right, out_sharding=sharding)

    # With G = g^T x, G^T G = x^T (g g^T) x, which is cheaper than forming G unless the sequence is long.
    if tokens * (2 * tokens * (m + n) + m * m + n * n) < m * n * (tokens + m + n):
        return Factors(
            summed(inputs, gradients @ gradients.mT @ inputs), summed(gradients, inputs @ inputs.mT @ gradients)
        )
    weight_gradients = gradients.mT @ inputs
    return Factors(summed(weight_gradients, weight_gradients), summed(weight_gradients.mT, weight_gradients.mT))
