"""The KL that a matrix is predicted to cost: from its errors once it is rounded, and per unit of error before that.

Both go by the undamped factors. Where a few directions make up most of a factor's trace, error feedback avoids those,
and the damping would be nearly all that is left to count.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax.linalg import triangular_solve
from jaxtyping import Array, Float

from ..runtime.compiled import compiled_algebra
from ..sketch.blocks import join_outputs, split_outputs
from .grid import Rounded
from .rotation import Signs, rotate
from .rounding import Feedback

# Traces are estimated from this many vectors of random signs, which takes a small part of the time of exact products.
# The error is a few percent, and up to a third where a few directions make up nearly all of both factors.
_PROBES = 128


def _probes(size: int) -> Float[Array, "size probes"]:
    return jnp.asarray(np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (size, _PROBES))).astype(jnp.float32)


@compiled_algebra()
def predicted_divergences(
    batch: tuple[Array, Feedback, Feedback | None], signs: Signs, rounded: Rounded
) -> Float[Array, " matrices"]:
    """For each matrix with the error D, tr(D^T H_O D H_I) / (2 tr H_O), which is the KL summed over one sequence."""

    def of_matrix(weights: Array, inputs: Feedback, outputs: Feedback | None, rounded: Rounded) -> Array:
        errors = rotate(weights.astype(jnp.float32), signs) - rounded.values().reshape(weights.shape)
        # The damping's share is measured with the same signs, so that most of the noise cancels with it.
        damped, plain = (_squares(errors @ vectors, outputs) for vectors in _typical_inputs(inputs))
        return jnp.maximum(damped - inputs.damping * plain, 0) * inputs.mean_diagonal / (2 * _PROBES * len(weights))

    with jax.default_matmul_precision("highest"):
        return jax.vmap(of_matrix)(*batch, rounded)


def _typical_inputs(inputs: Feedback) -> tuple[Float[Array, "inputs probes"], ...]:
    """Random vectors whose covariance is the scaled and damped input factor, and the signs that they are made of."""
    random_signs, in_place = _probes(len(inputs.order)), jnp.argsort(inputs.order)
    vectors = (inputs.within @ random_signs.reshape(*inputs.within.shape[:2], _PROBES)).reshape(-1, _PROBES)
    return (vectors + inputs.between.T @ vectors)[in_place], random_signs[in_place]


def _squares(changes: Float[Array, "outputs probes"], outputs: Feedback | None) -> Float[Array, ""]:
    """The summed squares of the changes, in the metric of the output factor scaled to a mean diagonal of one."""
    if outputs is None:
        return jnp.square(changes).sum()
    if outputs.order.ndim > 1:
        return jax.vmap(_squares)(split_outputs(changes, len(outputs.order)), outputs) @ _block_weights(outputs)
    changes = changes[outputs.order]
    damped = jnp.square(outputs.within[:, 0] * (changes + outputs.between @ changes)).sum()
    return damped - outputs.damping * jnp.square(changes).sum()


def _block_weights(blocks: Feedback) -> Float[Array, " blocks"]:
    overall = blocks.mean_diagonal.mean()
    return blocks.mean_diagonal / jnp.where(overall > 0, overall, 1)


@compiled_algebra()
def error_costs(feedback: Feedback) -> Float[Array, " size"]:
    """What a unit of squared rounding error costs in each row or column, once it has been fed back to the others.

    Without feedback this would be the factor's diagonal. `feedback` must have blocks of one weight.
    """

    def of_factor(each: Feedback) -> Array:
        # Column j of (I + U)^-1 is the change to all the weights that an error at j leaves behind.
        probed = triangular_solve(
            each.between, _probes(len(each.order)), left_side=True, transpose_a=True, unit_diagonal=True
        )
        costs = jnp.square(each.within[:, 0, 0]) - each.damping * jnp.square(probed).mean(1)
        return (costs * each.mean_diagonal)[jnp.argsort(each.order)]

    return of_factor(feedback) if feedback.order.ndim == 1 else join_outputs(jax.lax.map(of_factor, feedback))
