"""Recording the inputs and output gradients (the "taps") of every matrix in a block.

lalamo applies a matrix to one vector, under one vmap over tokens and another over the batch. To get all the vectors
out, each matrix is given dummy arrays, whose custom "gradient" is defined to be the matrix's inputs and output
gradients. vmap would sum that gradient over the tokens, so `_gather` has a batching rule that stacks them instead.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from lalamo.utils.sharding import LogicalAxis
from lalamo.weight_matrix import FullPrecisionMatrix

from .forward import Activations, Block, BlockInput
from .layers import AnyMatrix, LayerPath, linear_layers, with_layers


class Taps(NamedTuple):
    inputs: Float[Array, "*experts batch tokens inputs"]
    output_gradients: Float[Array, "*experts batch tokens outputs"]


# The gradient of a block's input, and the taps of each of its matrices.
type _Gradients = tuple[Activations, dict[LayerPath, Taps]]


@jax.custom_batching.custom_vmap
def _gather(vectors: Array, like: Array) -> Array:
    """Returns `vectors` once every vmap has added its axis to them. Before that, the result is a NaN placeholder."""
    return vectors.astype(like.dtype) if vectors.ndim == like.ndim else jnp.full_like(like, jnp.nan)


@_gather.def_vmap
def _gather_batched(axis_size: int, batched: list[bool], vectors: Array, like: Array) -> tuple[Array, bool]:
    return _gather(vectors, like), False


@jax.custom_vjp
def _tap(taps: Taps, inputs: Array, outputs: Array) -> Array:
    return outputs


def _tap_backward(saved: tuple[Taps, Array], gradients: Array) -> tuple[Taps, None, Array]:
    taps, inputs = saved
    return Taps(_gather(inputs, taps.inputs), _gather(gradients, taps.output_gradients)), None, gradients


_tap.defvjp(lambda taps, inputs, outputs: (outputs, (taps, inputs)), _tap_backward)


class _TappedMatrix(FullPrecisionMatrix):
    taps: Taps = eqx.field(kw_only=True)

    def dot(self, vector: Array, **options: Any) -> Array:
        return _tap(self.taps, vector, super().dot(vector, **options))


def tapped_backward(block: Block, inputs: BlockInput, gradient: Activations | None) -> _Gradients:
    """Backpropagates through a block. If `gradient` is None, only the taps' inputs are meaningful."""
    result, pull_back = _tapped(block, inputs)
    return pull_back(result if gradient is None else gradient)


def tapped_forward(block: Block, inputs: BlockInput) -> tuple[Activations, dict[LayerPath, Array]]:
    """The block's output, and the inputs of each of its matrices."""
    result, pull_back = _tapped(block, inputs)
    return result, {path: taps.inputs for path, taps in pull_back(result)[1].items()}


def _tapped(block: Block, inputs: BlockInput) -> tuple[Activations, Callable[[Activations], _Gradients]]:
    """The block's output and its pullback, with a tap on every matrix."""
    layers, (activations, side_input) = linear_layers(block.module), inputs

    def empty(matrix: AnyMatrix) -> Taps:
        *experts, rows, columns = matrix.shape
        sharding = matrix.sharding_config.resolve_sharding((*[None] * len(experts), LogicalAxis.BATCH, None, None))
        shapes = ((*experts, *activations.hidden.shape[:2], size) for size in (columns, rows))
        return Taps(*(jnp.zeros(shape, activations.hidden.dtype, out_sharding=sharding) for shape in shapes))

    def apply(activations: Activations, taps: dict[LayerPath, Taps]) -> Activations:
        tapped = {path: _TappedMatrix(**vars(matrix), taps=taps[path]) for path, matrix in layers.items()}
        return replace(block, module=with_layers(block.module, tapped))(activations, side_input)

    return jax.vjp(apply, activations, {path: empty(matrix) for path, matrix in layers.items()})
