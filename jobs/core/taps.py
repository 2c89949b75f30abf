"""Seeing the inputs and output gradients of a block's matrices.

lalamo applies a matrix to one vector, under a vmap over tokens and another over the batch. To see all the vectors, each
matrix carries unused arrays whose "gradient" is defined as the layer's inputs and output gradients. vmap would sum that
over the tokens, so `_gather` has a batching rule that stacks them instead.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from lalamo.utils.sharding import LogicalAxis
from lalamo.weight_matrix import FullPrecisionMatrix

from .forward import Block, Carry, Extra, LayerPath
from .model import linear_layers, with_layers


class Taps(NamedTuple):
    inputs: Float[Array, "*experts batch tokens inputs"]
    output_gradients: Float[Array, "*experts batch tokens outputs"]


@jax.custom_batching.custom_vmap
def _gather(vectors: Array, like: Array) -> Array:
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


def tapped_backward(
    block: Block, carry: Carry, extra: Extra, gradient: Carry | None
) -> tuple[Carry, dict[LayerPath, Taps]]:
    """The gradient of the block's input, and the taps. With no `gradient`, only their inputs mean anything."""
    result, pull_back = _tapped(block, carry, extra)
    return pull_back(result if gradient is None else gradient)


def tapped_forward(block: Block, carry: Carry, extra: Extra) -> tuple[Carry, dict[LayerPath, Array]]:
    """The block's result, and its matrices' inputs."""
    result, pull_back = _tapped(block, carry, extra)
    return result, {path: taps.inputs for path, taps in pull_back(result)[1].items()}


def _tapped(block: Block, carry: Carry, extra: Extra) -> tuple[Carry, Any]:
    layers: dict[LayerPath, Any] = linear_layers(block.module)

    def empty(matrix: FullPrecisionMatrix) -> Taps:
        *experts, outputs, inputs = matrix.shape
        sharding = matrix.sharding_config.resolve_sharding((*[None] * len(experts), LogicalAxis.BATCH, None, None))
        shapes = ((*experts, *carry.hidden.shape[:2], size) for size in (inputs, outputs))
        return Taps(*(jnp.zeros(shape, carry.hidden.dtype, out_sharding=sharding) for shape in shapes))

    def apply(carry: Carry, taps: dict[LayerPath, Taps]) -> Carry:
        tapped = {path: _TappedMatrix(**vars(matrix), taps=taps[path]) for path, matrix in layers.items()}
        return replace(block, module=with_layers(block.module, tapped))(carry, extra)

    return jax.vjp(apply, carry, {path: empty(matrix) for path, matrix in layers.items()})
