"""Recording the inputs and output gradients (the "taps") of every matrix in a block.

lalamo applies a matrix to one vector, under one vmap over tokens and another over the batch. To get all the vectors
out, each matrix is given dummy arrays, whose custom "gradient" is defined to be the matrix's inputs and output
gradients. vmap would sum that gradient over the tokens, so `_gather` has a batching rule that stacks them instead.
The matrices of a mixture of experts get all their vectors in one call, one for each token and active expert.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from lalamo.utils.sharding import LogicalAxis

from .experts import RoutedMatrix, active_experts
from .forward import Activations, Block, BlockInput
from .layers import AnyMatrix, LayerPath, linear_layers, with_layers
from .tiles import Experts, Slots


class Taps(NamedTuple):
    inputs: Float[Array, "batch tokens inputs"]
    output_gradients: Float[Array, "batch tokens outputs"]


class RoutedTaps(NamedTuple):
    """The taps of a mixture's matrix, for each token at each of its active experts."""

    inputs: Slots
    output_gradients: Slots
    experts: Experts


# The gradient of a block's input, and the taps of each of its matrices.
type _Gradients = tuple[Activations, dict[LayerPath, Taps | RoutedTaps]]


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


@jax.custom_vjp
def _tap_routed(taps: RoutedTaps, inputs: Slots, experts: Experts, outputs: Slots) -> Slots:
    return outputs


def _tap_routed_backward(saved: tuple[Slots, Experts], gradients: Slots) -> tuple[RoutedTaps, None, None, Slots]:
    inputs, experts = saved
    # Only floats have gradients, so the experts' numbers travel as floats.
    return RoutedTaps(inputs, gradients, experts.astype(jnp.float32)), None, None, gradients


_tap_routed.defvjp(lambda taps, inputs, experts, outputs: (outputs, (inputs, experts)), _tap_routed_backward)


class _TappedMatrix(RoutedMatrix):
    taps: Any = eqx.field(kw_only=True)

    def dot(self, vector: Array, **options: Any) -> Array:
        return _tap(self.taps, vector, super().dot(vector, **options))

    def routed_dot(self, vectors: Slots, experts: Experts) -> Slots:
        return _tap_routed(self.taps, vectors, experts, super().routed_dot(vectors, experts))


def tapped_backward(block: Block, inputs: BlockInput, gradient: Activations | None) -> _Gradients:
    """Backpropagates through a block. If `gradient` is None, only the taps' inputs are meaningful."""
    result, pull_back = _tapped(block, inputs)
    return pull_back(result if gradient is None else gradient)


def tapped_forward(block: Block, inputs: BlockInput) -> _Gradients:
    """The block's output, and the taps of each of its matrices, whose output gradients mean nothing."""
    result, pull_back = _tapped(block, inputs)
    return result, pull_back(result)[1]


def _tapped(block: Block, inputs: BlockInput) -> tuple[Activations, Callable[[Activations], _Gradients]]:
    """The block's output and its pullback, with a tap on every matrix."""
    layers, (activations, side_input) = linear_layers(block.module), inputs

    def empty(matrix: AnyMatrix) -> Taps | RoutedTaps:
        *experts, rows, columns = matrix.shape
        hidden = activations.hidden

        def zeros(*shape: int, dtype: jnp.dtype = hidden.dtype) -> Array:
            sharding = matrix.sharding_config.resolve_sharding((LogicalAxis.BATCH, None, *[None] * len(shape)))
            return jnp.zeros((*hidden.shape[:2], *shape), dtype, out_sharding=sharding)

        if not experts:
            return Taps(zeros(columns), zeros(rows))
        active = active_experts(block.module)
        return RoutedTaps(zeros(active, columns), zeros(active, rows), zeros(active, dtype=jnp.dtype(jnp.float32)))

    def apply(activations: Activations, taps: dict[LayerPath, Taps | RoutedTaps]) -> Activations:
        tapped = {path: _TappedMatrix(**vars(matrix), taps=taps[path]) for path, matrix in layers.items()}
        return replace(block, module=with_layers(block.module, tapped))(activations, side_input)

    result, pull_back = jax.vjp(apply, activations, {path: empty(matrix) for path, matrix in layers.items()})

    def gradients(gradient: Activations) -> _Gradients:
        input_gradient, taps = pull_back(gradient)
        for path, each in taps.items():
            if isinstance(each, RoutedTaps):
                taps[path] = each._replace(experts=each.experts.astype(jnp.int32))
        return input_gradient, taps

    return result, gradients
