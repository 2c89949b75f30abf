"""The compiled functions that sum, over tokens, what the regression of a matrix needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..model.forward import Activations, Block, BlockInput
from ..model.layers import LayerPath, linear_layers
from ..model.taps import tapped_forward
from ..runtime.compiled import compiled
from ..sketch.symmetric import Panels, add_products, zero_panels


class Recording(NamedTuple):
    """What one model computed for a batch."""

    inputs: Float[Array, "*experts batch tokens inputs"]
    # The block's output, if it was asked for.
    output: Activations | None


class Moments(NamedTuple):
    """Sums over tokens of x x^T and x e^T, where x is the student's input and e is the teacher minus the student."""

    inputs: Panels
    errors: Float[Array, "*experts inputs errors"]
    tokens: Float[Array, "*experts"]


@compiled(static_argnames=("path", "with_output"))
def record_inputs(block: Block, inputs: BlockInput, *, path: LayerPath, with_output: bool) -> Recording:
    """The inputs of the matrix at `path`. Without `with_output`, XLA skips everything after that matrix."""
    output, matrix_inputs = tapped_forward(block, inputs)
    return Recording(matrix_inputs[path], output if with_output else None)


@compiled(static_argnames=("path", "fits_hidden"), keep_unused=True)
def empty_moments(block: Block, *, path: LayerPath, fits_hidden: bool) -> Moments:
    matrix = linear_layers(block.module)[path]
    (*experts, outputs, inputs), sharding = matrix.shape, matrix.sharding_config

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.float32, out_sharding=sharding.make_sharding((None,) * len(shape)))

    panels = zero_panels(tuple(experts), inputs, sharding)
    return Moments(panels, zeros(*experts, inputs, outputs if fits_hidden else inputs), zeros(*experts))


@compiled(donate_argnames="moments")
def add_moments(moments: Moments, teacher: Recording, student: Recording, lengths: Int[Array, " batch"]) -> Moments:
    """Adds a batch. The error is that of the block's output if both recorded it, and else of the matrix's inputs.

    Each token is weighted so that its relative error counts, because the first token of a sequence can be a thousand
    times as large as the others.
    """
    target, actual = teacher.inputs, student.inputs
    if teacher.output and student.output:
        target, actual = teacher.output.hidden, student.output.hidden
    inputs, squares = student.inputs, jnp.square(target.astype(jnp.float32)).mean(-1)
    # An expert counts only the tokens that both models route to it.
    counted = (jnp.arange(inputs.shape[-2]) < lengths[:, None] - 1) & (squares > 0) & inputs.any(-1)
    weighted = (inputs * jnp.where(counted, 1 / squares, 0)[..., None]).astype(inputs.dtype)
    errors = jnp.einsum(
        "...bti,...btj->...ij",
        weighted,
        target - actual,
        preferred_element_type=jnp.float32,
        out_sharding=jax.typeof(moments.errors).sharding,
    )
    panels = add_products(moments.inputs, weighted, inputs)
    return Moments(panels, moments.errors + errors, moments.tokens + counted.sum((-2, -1)))
