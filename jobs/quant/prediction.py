"""The KL that each rounded matrix is predicted to cost, by the objective that it was rounded for."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..runtime.compiled import compiled_algebra
from ..sketch.blocks import split_outputs
from .grid import Rounded
from .rotation import Signs, rotate
from .rounding import Feedback

# The objective is a trace, which is estimated from this many vectors of random signs. Its error is a few percent at
# most, and it takes a small part of the time of the exact product.
_PROBES = 128


@compiled_algebra()
def predicted_divergences(
    batch: tuple[Array, Feedback, Feedback | None], signs: Signs, rounded: Rounded
) -> Float[Array, " matrices"]:
    """For each matrix with the error D, tr(D^T H_O D H_I) / (2 tr H_O), which is the KL summed over one sequence.

    The factors count as damped, but with the traces that they had. Undamped, they would flatter the error feedback,
    which has fitted their noise.
    """

    def of_matrix(weights: Array, inputs: Feedback, outputs: Feedback | None, rounded: Rounded) -> Array:
        errors = rotate(weights.astype(jnp.float32), signs) - rounded.values().reshape(weights.shape)
        changes = errors @ _typical_inputs(inputs)
        if outputs is None:
            squares = jnp.square(changes).sum()
        elif outputs.order.ndim == 1:
            squares = _weighted_squares(changes, outputs)
        else:
            by_block = jax.vmap(_weighted_squares)(split_outputs(changes, len(outputs.order)), outputs)
            overall = outputs.mean_diagonal.mean()
            squares = by_block @ outputs.mean_diagonal / jnp.where(overall > 0, overall, 1)
        return squares * inputs.mean_diagonal / (2 * _PROBES * len(weights))

    return jax.vmap(of_matrix)(*batch, rounded)


def _typical_inputs(inputs: Feedback) -> Float[Array, "inputs probes"]:
    """Random vectors whose covariance is the damped input factor, scaled to a mean diagonal of one."""
    random_signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (*inputs.within.shape[:2], _PROBES))
    vectors = (inputs.within @ jnp.asarray(random_signs).astype(jnp.float32)).reshape(-1, _PROBES)
    vectors += inputs.between.T @ vectors
    return vectors[jnp.argsort(inputs.order)] / jnp.sqrt(1 + inputs.damping)


def _weighted_squares(changes: Float[Array, "outputs probes"], outputs: Feedback) -> Float[Array, ""]:
    """The summed squares of the changes in the metric of the damped output factor, scaled likewise."""
    changes = changes[outputs.order]
    return jnp.square(outputs.within[:, 0] * (changes + outputs.between @ changes)).sum() / (1 + outputs.damping)
