"""The compiled functions that fit a matrix to give the teacher's outputs from the student's inputs."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..formats import NumberFormat
from ..quant.packing import Packed, unpack
from ..quant.rotation import Signs, unrotate
from ..runtime.compiled import compiled_algebra
from ..sketch.blocks import output_diagonal
from ..sketch.fisher import Factors
from ..sketch.symmetric import from_panels, from_triangle
from .moments import Moments

# The ridge penalty weighs as much as this many tokens that ask for no change. It is larger when fitting the hidden
# state, less of whose error can be predicted from the matrix's inputs.
_RIDGE_TOKENS = 2000
_HIDDEN_RIDGE_TOKENS = 10000
_RIDGE_FLOOR = 0.1
# The input factor for rounding is this share of the student's inputs. The rest comes from the sketch.
_INPUTS_SHARE = 2 / 3
# With fewer tokens than this per input channel, that factor gets extra damping, of up to _MOST_DAMPING.
_ENOUGH_TOKENS = 4
_MOST_DAMPING = 0.2


def _with_unit_diagonal(matrix: Array) -> Array:
    mean = jnp.diagonal(matrix).mean()
    return matrix / jnp.where(mean > 0, mean, 1)


@compiled_algebra(static_argnames="fits_hidden")
def fit_matrix(
    weights: Float[Array, "m n"], fitted: Moments, held_out: Moments, sketch: Factors[Any], *, fits_hidden: bool
) -> tuple[Float[Array, "m n"], Float[Array, "n n"]]:
    """Corrects the weights by ridge regression. Returns them with the input factor to round them with.

    With `fits_hidden` the correction aims at the teacher's hidden state, and otherwise it undoes the error in the
    matrix's inputs. Earlier matrices were fitted on the same tokens, so those make the student look better than it is.
    The held-out tokens therefore decide how much of the correction to keep.
    """
    weights, gram = weights.astype(jnp.float32), from_panels(fitted.inputs)
    scales = jnp.diagonal(gram)
    strength = (_HIDDEN_RIDGE_TOKENS if fits_hidden else _RIDGE_TOKENS) / fitted.tokens
    ridge = strength * (scales + _RIDGE_FLOOR * scales.mean())
    importance = jnp.ones(len(weights)) if sketch.output is None else output_diagonal(sketch.output, len(weights))
    importance /= importance.mean()
    with jax.default_matmul_precision("highest"):
        lower = jnp.linalg.cholesky(gram + jnp.diag(ridge), symmetrize_input=False)
        change = jax.scipy.linalg.cho_solve((lower, True), fitted.errors)
        weighted = change * (importance if fits_hidden else importance @ jnp.square(weights))
        gain, cost = (weighted * held_out.errors).sum(), (weighted * (from_panels(held_out.inputs) @ change)).sum()
        # An expert that saw no token gives NaN here, which fails both comparisons, so it stays unchanged.
        change = jnp.where((gain > 0) & (cost > 0), jnp.minimum(gain / cost, 1) * change.T, 0)
        weights += change if fits_hidden else weights @ change
    factor = _with_unit_diagonal(gram)
    if sketch.input is not None:
        factor = _INPUTS_SHARE * factor + (1 - _INPUTS_SHARE) * _with_unit_diagonal(from_triangle(sketch.input))
    shortfall = jnp.maximum(1 - fitted.tokens / (_ENOUGH_TOKENS * len(gram)), 0)
    return weights, factor + _MOST_DAMPING * shortfall * jnp.eye(len(gram))


@compiled_algebra(static_argnames=("format", "dtype", "partition"))
def dequantize(
    packed: Packed, signs: Signs, *, format: NumberFormat, dtype: np.dtype, partition: jax.P
) -> Float[Array, "*experts outputs inputs"]:
    """The dense weights that a quantized matrix stands for, with the rotation undone, sharded by `partition`."""
    values = unpack(packed, format).values()
    with jax.default_matmul_precision("highest"):
        weights = unrotate(values.reshape(*values.shape[:-2], -1), signs).astype(dtype)
    return cast(Array, jax.sharding.reshard(weights, jax.typeof(weights).sharding.update(spec=partition)))
