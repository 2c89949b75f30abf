"""The compiled steps that fit a matrix to give the teacher's outputs from the student's inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .forward import Block, Carry, Extra, LayerPath
from .grid import Rounded
from .model import linear_layers
from .rotation import Signs, unrotate
from .sketch import Factors
from .steps import algebra_step, step
from .symmetric import Panels, add_products, diagonal, from_panels, from_triangle, zero_panels
from .taps import tapped_forward

# The ridge weighs as much as this many tokens that ask for no change. Less of a hidden state's error can be foreseen.
_RIDGE_TOKENS = 2000
_HIDDEN_RIDGE_TOKENS = 10000
_RIDGE_FLOOR = 0.1
# Of the student's inputs in the factor that it is rounded with. The sketch has the rest.
_INPUTS_SHARE = 2 / 3
# With fewer tokens than this for each input, that factor is damped more, by up to this much.
_ENOUGH_TOKENS = 4
_MOST_DAMPING = 0.2


class Seen(NamedTuple):
    inputs: Float[Array, "*experts batch tokens inputs"]
    # The block's result, if it was asked for.
    result: Carry | None


class Moments(NamedTuple):
    """Over tokens, x x^T and x e^T, where x is the student's input and e is what the student lacks."""

    inputs: Panels
    errors: Float[Array, "*experts inputs errors"]
    tokens: Float[Array, "*experts"]


@step(static_argnames=("path", "with_result"))
def watch_step(block: Block, carry: Carry, extra: Extra, *, path: LayerPath, with_result: bool) -> Seen:
    """The compiler drops all that comes after the matrix, unless the result needs it."""
    result, inputs = tapped_forward(block, carry, extra)
    return Seen(inputs[path], result if with_result else None)


@step(static_argnames=("path", "of_hidden"), keep_unused=True)
def empty_moments(block: Block, *, path: LayerPath, of_hidden: bool) -> Moments:
    matrix = linear_layers(block.module)[path]
    (*experts, outputs, inputs), sharding = matrix.shape, matrix.sharding_config

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.float32, out_sharding=sharding.make_sharding((None,) * len(shape)))

    panels = zero_panels(tuple(experts), inputs, sharding)
    return Moments(panels, zeros(*experts, inputs, outputs if of_hidden else inputs), zeros(*experts))


@step(donate_argnames="moments")
def moments_step(moments: Moments, teacher: Seen, student: Seen, lengths: Int[Array, " batch"]) -> Moments:
    """The error is in the hidden state where the student's is given, and else in the matrix's inputs.

    A token counts by its relative error. The first of a sequence can be a thousand times as large as the others.
    """
    wanted, given = teacher.inputs, student.inputs
    if teacher.result and student.result:
        wanted, given = teacher.result.hidden, student.result.hidden
    inputs, squares = student.inputs, jnp.square(wanted.astype(jnp.float32)).mean(-1)
    # An expert counts the tokens that both models send to it.
    counted = (jnp.arange(inputs.shape[-2]) < lengths[:, None] - 1) & (squares > 0) & inputs.any(-1)
    weighted = (inputs * jnp.where(counted, 1 / squares, 0)[..., None]).astype(inputs.dtype)
    errors = jnp.einsum(
        "...bti,...btj->...ij",
        weighted,
        wanted - given,
        preferred_element_type=jnp.float32,
        out_sharding=jax.typeof(moments.errors).sharding,
    )
    panels = add_products(moments.inputs, weighted, inputs)
    return Moments(panels, moments.errors + errors, moments.tokens + counted.sum((-2, -1)))


def _of_unit_diagonal(matrix: Array) -> Array:
    mean = jnp.diagonal(matrix).mean()
    return matrix / jnp.where(mean > 0, mean, 1)


@algebra_step(static_argnames="of_hidden")
def fit_step(
    weights: Float[Array, "outputs inputs"], fitted: Moments, held_out: Moments, sketch: Factors, *, of_hidden: bool
) -> tuple[Float[Array, "outputs inputs"], Float[Array, "inputs inputs"]]:
    """The weights to round, and the input factor to round them with.

    Earlier matrices were fitted on the same tokens, which so look better than they are. Only held-out ones can say how
    much of the change to keep.
    """
    weights, gram = weights.astype(jnp.float32), from_panels(fitted.inputs)
    scales = jnp.diagonal(gram)
    share = (_HIDDEN_RIDGE_TOKENS if of_hidden else _RIDGE_TOKENS) / fitted.tokens
    ridge = share * (scales + _RIDGE_FLOOR * scales.mean())
    importance = jnp.ones(len(weights)) if sketch.output is None else diagonal(sketch.output)
    importance /= importance.mean()
    with jax.default_matmul_precision("highest"):
        lower = jnp.linalg.cholesky(gram + jnp.diag(ridge), symmetrize_input=False)
        change = jax.scipy.linalg.cho_solve((lower, True), fitted.errors)
        weighted = change * (importance if of_hidden else importance @ jnp.square(weights))
        gain, cost = (weighted * held_out.errors).sum(), (weighted * (from_panels(held_out.inputs) @ change)).sum()
        # An expert that saw no token gives NaN, and stays as it is.
        change = jnp.where((gain > 0) & (cost > 0), jnp.minimum(gain / cost, 1) * change.T, 0)
        weights += change if of_hidden else weights @ change
    factor = _of_unit_diagonal(gram)
    if sketch.input is not None:
        factor = _INPUTS_SHARE * factor + (1 - _INPUTS_SHARE) * _of_unit_diagonal(from_triangle(sketch.input))
    lacking = jnp.maximum(1 - fitted.tokens / (_ENOUGH_TOKENS * len(gram)), 0)
    return weights, factor + _MOST_DAMPING * lacking * jnp.eye(len(gram))


@step()
def values_step(rounded: Rounded, signs: Signs) -> Float[Array, "*experts outputs inputs"]:
    values = rounded.values()
    with jax.default_matmul_precision("highest"):
        return unrotate(values.reshape(*values.shape[:-2], -1), signs)
