"""The weights with which each token counts in the two factors of the balanced sketch.

Error feedback takes the error out of the directions in which a factor is large. What a token still costs therefore
depends on how unusual its input and its gradient are, and not on their plain lengths, which a few channels dominate.
So each side's factor weights a token by the "relative size" of its other side. Relative sizes have heavy tails, and
with their square roots a few rare tokens no longer make up most of a factor.

All sums are over one sequence, so that batches and shards do not change the result.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..model.tiles import Experts

# A channel's mean square counts as larger by this share of the mean over all channels, so that none is divided by zero.
_CHANNEL_FLOOR = 0.01

type _Vectors = Float[Array, "batch tokens *active channels"]
type _Scalars = Float[Array, "batch tokens *active"]
# Gives each token the sum over the tokens that go through the same matrix in the same sequence.
type Total = Callable[[_Scalars], _Scalars]


def sequence_total(values: Float[Array, "batch tokens"]) -> Array:
    return values.sum(1, keepdims=True)


def expert_total(experts: Experts, count: int, values: Float[Array, "batch tokens active"]) -> Array:
    """The `Total` in a mixture of `count` experts."""
    is_own = experts[..., None] == jnp.arange(count)
    return jnp.where(is_own, jnp.where(is_own, values[..., None], 0).sum((1, 2), keepdims=True), 0).sum(-1)


def _ratio(numerator: Array, denominator: Array) -> Array:
    return jnp.where(denominator > 0, numerator / denominator, 0)


def _sizes(vectors: _Vectors, counted: Array) -> tuple[_Scalars, _Scalars]:
    """Each vector's squared length, and its relative size: the same with each channel over its mean in the sequence."""
    squares = jnp.square(jnp.where(counted[..., None], vectors, 0).astype(jnp.float32))
    channels = squares.sum(range(1, squares.ndim - 1), keepdims=True)
    channels += _CHANNEL_FLOOR * channels.mean(-1, keepdims=True)
    return squares.sum(-1), (squares * _ratio(jnp.ones_like(channels), channels)).mean(-1)


def balanced(
    inputs: _Vectors, gradients: _Vectors, counted: Bool[Array, "batch tokens *active"], total: Total
) -> tuple[_Vectors, _Vectors]:
    """Scales the vectors, so that the sums of their outer products are the factors.

    As in Sketch B, both factors get the same trace, which estimates that of the Fisher matrix.
    """
    input_lengths, input_sizes = _sizes(inputs, counted)
    gradient_lengths, gradient_sizes = _sizes(gradients, counted)
    input_weights = jnp.sqrt(_ratio(gradient_sizes, input_sizes))
    gradient_weights = _ratio(jnp.ones_like(input_weights), input_weights)
    # One over the effective number of tokens, which gives back the mass that the square roots took from the rare ones.
    products = input_sizes * gradient_sizes
    share = _ratio(total(products), jnp.square(total(jnp.sqrt(products))))

    def scaled(vectors: Array, weights: Array, other_trace: Array) -> Array:
        return (vectors * jnp.sqrt(weights * share * other_trace)[..., None]).astype(vectors.dtype)

    return (
        scaled(inputs, input_weights, total(gradient_weights * gradient_lengths)),
        scaled(gradients, gradient_weights, total(input_weights * input_lengths)),
    )
