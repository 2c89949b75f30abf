"""A mixture of experts that sends each token only to its active experts, and whose matrices can be tapped."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from lalamo.modules import Decoder
from lalamo.modules.linear import Linear
from lalamo.modules.mlp import MixtureOfExperts
from lalamo.modules.transformer_layer import TransformerLayer
from lalamo.modules.utils import call_vmapped_twice
from lalamo.utils.sharding import LogicalAxis
from lalamo.weight_matrix import FullPrecisionMatrix

from .layers import is_matrix
from .tiles import Experts, Slots, add_by_expert, map_by_expert


@jax.custom_vjp
def _routed_product(weights: Float[Array, "experts outputs inputs"], vectors: Slots, experts: Experts) -> Slots:
    """Each slot's vector times its expert's matrix. JAX cannot differentiate the tiles' loop, whose length varies."""
    return map_by_expert(partial(jnp.einsum, "eoi,ebti->ebto"), weights, experts, vectors)


def _routed_product_backward(saved: tuple[Array, Slots, Experts], gradients: Slots) -> tuple[Array, Slots, None]:
    weights, vectors, experts = saved

    def add(sums: Array, gradients: Array, vectors: Array) -> Array:
        return sums + jnp.einsum("ebto,ebti->eoi", gradients, vectors, preferred_element_type=jnp.float32)

    zeros = jax.sharding.reshard(jnp.zeros(weights.shape, jnp.float32), jax.typeof(weights).sharding)
    weight_gradients = add_by_expert(add, zeros, experts, gradients, vectors)
    input_gradients = map_by_expert(partial(jnp.einsum, "eoi,ebto->ebti"), weights, experts, gradients)
    return weight_gradients.astype(weights.dtype), input_gradients, None


_routed_product.defvjp(lambda *arguments: (_routed_product(*arguments), arguments), _routed_product_backward)


class RoutedMatrix(FullPrecisionMatrix):
    """The stacked matrices of a mixture's experts. A subclass can watch what passes through `routed_dot`."""

    def routed_dot(self, vectors: Slots, experts: Experts) -> Slots:
        return _routed_product(self.weights.astype(vectors.dtype), vectors, experts)


def _project(linear: Linear, vectors: Slots, experts: Experts) -> Slots:
    matrix = linear.weights if isinstance(linear.weights, RoutedMatrix) else RoutedMatrix(**vars(linear.weights))
    outputs = matrix.routed_dot(vectors, experts)
    if linear.biases is None:
        return outputs
    return outputs + linear.biases.astype(outputs.dtype).at[experts].get(out_sharding=jax.typeof(outputs).sharding)


class _RoutedExperts(MixtureOfExperts):  # type: ignore[misc]
    """Computes what lalamo's mixture does, whose own prefill applies every expert to every token."""

    def __call__(  # type: ignore[override]
        self, inputs: Float[Array, "batch tokens channels"], lengths_without_padding: None, **options: Any
    ) -> Float[Array, "batch tokens channels"]:
        experts, shares = self._route(inputs, **options)
        mlp, config = self.experts, self.experts.config
        copies = jnp.broadcast_to(inputs[:, :, None], (*experts.shape, inputs.shape[-1]))
        up, gate = jnp.split(_project(mlp.up_projection, copies, experts), 2, axis=-1)
        if config.gate_clipping is not None:
            gate = jnp.clip(gate, *config.gate_clipping)
        if config.up_clipping is not None:
            up = jnp.clip(up, *config.up_clipping)
        return (shares[..., None] * _project(mlp.down_projection, up * config.activation(gate), experts)).sum(2)

    def _route(self, inputs: Array, **options: Any) -> tuple[Experts, Float[Array, "batch tokens active"]]:
        """Each token's active experts, the shared ones last, and their shares of its output."""
        config = self.config

        def project(linear: Linear) -> Array:
            return call_vmapped_twice(
                linear,
                inputs,
                forward_pass_config=options["forward_pass_config"].matmul_config,
                keychain=options["keychain"],
                added_sharding_axes=(self.sharding_config.resolve_axis(LogicalAxis.BATCH), None),
            )[0]

        route = partial(config.routing_function.call_unbatched, num_active=config.num_active_routed_experts)
        routing = jax.vmap(jax.vmap(route))(project(self.router))
        # The n-th active expert is the first at which the running count of active ones exceeds n.
        counts = jnp.cumsum(routing.expert_mask, axis=-1)
        routed = (counts[:, :, None] <= jnp.arange(config.num_active_routed_experts)[:, None]).sum(-1)
        shares = jnp.take_along_axis(routing.expert_weights, routed, axis=-1)
        gate = jnp.ones_like(shares[..., :1]) if self.gate is None else jax.nn.sigmoid(project(self.gate))
        shared = [
            jnp.full_like(routed[..., :1], each) for each in range(config.num_routed_experts, config.mixture_size)
        ]
        return jnp.concatenate([routed, *shared], axis=-1), jnp.concatenate([shares, *[gate] * len(shared)], axis=-1)


def with_routed_experts(layer: TransformerLayer) -> TransformerLayer:
    return replace(layer, mlp=_RoutedExperts(**vars(layer.mlp))) if isinstance(layer.mlp, MixtureOfExperts) else layer


def active_experts(layer: object) -> int:
    """How many experts each token goes to in a layer that has experts, the shared ones included."""
    config = cast(Any, layer).mlp.config
    return int(config.num_active_routed_experts + config.num_shared_experts)


def active_parameters(decoder: Decoder) -> int:
    """How many of a model's parameters one token uses: all but those of the experts that it is not sent to."""

    def size(tree: object) -> int:
        return sum(math.prod(node.shape) for node in jax.tree.leaves(tree, is_leaf=is_matrix))

    def idle(layer: Any) -> int:
        count = layer.mlp.config.mixture_size
        return int(size(layer.mlp.experts) // count * (count - active_experts(layer)))

    layers = decoder.transformer.layers
    return size(decoder) - sum(idle(layer) for layer in layers if isinstance(layer.mlp, MixtureOfExperts))
