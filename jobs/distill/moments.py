"""The compiled functions that sum, over tokens, what the regression of a matrix needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..model.forward import Activations, Block, BlockInput
from ..model.layers import LayerPath, linear_layers
from ..model.taps import RoutedTaps, tapped_forward
from ..model.tiles import NO_EXPERT, Experts, add_by_expert
from ..runtime.compiled import compiled
from ..sketch.symmetric import Panels, add_products, zero_panels


class Recording(NamedTuple):
    """What one model computed for a batch."""

    inputs: Float[Array, "batch tokens *active inputs"]
    # The block's output, if it was asked for.
    output: Activations | None
    # For a mixture's matrix, the expert that each input went to.
    experts: Experts | None = None


class Moments(NamedTuple):
    """Sums over tokens of x x^T and x e^T, where x is the student's input and e is the teacher minus the student."""

    inputs: Panels
    errors: Float[Array, "*experts inputs errors"]
    tokens: Float[Array, "*experts"]


@compiled(static_argnames=("path", "with_output"))
def record_inputs(block: Block, inputs: BlockInput, *, path: LayerPath, with_output: bool) -> Recording:
    """The inputs of the matrix at `path`. Without `with_output`, XLA skips everything after that matrix."""
    output, all_taps = tapped_forward(block, inputs)
    taps = all_taps[path]
    return Recording(
        taps.inputs, output if with_output else None, taps.experts if isinstance(taps, RoutedTaps) else None
    )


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
    For experts it is always that of the inputs.

    Each token is weighted so that its relative error counts, because the first token of a sequence can be a thousand
    times as large as the others.
    """
    counted = jnp.arange(student.inputs.shape[1]) < lengths[:, None] - 1
    if teacher.experts is None or student.experts is None:
        target, actual = teacher.inputs, student.inputs
        if teacher.output and student.output:
            target, actual = teacher.output.hidden, student.output.hidden
        return _add_tokens(moments, jnp.where(counted[..., None], student.inputs, 0), target, actual)
    # An expert counts only the tokens that both models route to it.
    same = (student.experts[..., None] == teacher.experts[..., None, :]) & counted[..., None, None]
    target = jnp.take_along_axis(teacher.inputs, same.argmax(-1)[..., None], axis=2)
    return add_by_expert(
        lambda moments, inputs, target: _add_tokens(moments, inputs, target, inputs),
        moments,
        jnp.where(same.any(-1), student.experts, NO_EXPERT),
        student.inputs,
        target,
    )


def _add_tokens(
    moments: Moments, inputs: Float[Array, "*experts batch tokens inputs"], target: Array, actual: Array
) -> Moments:
    """Adds the tokens whose inputs and target are not zero."""
    squares = jnp.square(target.astype(jnp.float32)).mean(-1)
    counted = (squares > 0) & inputs.any(-1)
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
