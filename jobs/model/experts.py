"""A mixture of experts written as a loop, so that each expert's inputs and gradients can be recorded."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from lalamo.modules.linear import Linear
from lalamo.modules.mlp import DenseMLP, MixtureOfExperts
from lalamo.modules.transformer_layer import TransformerLayer
from lalamo.modules.utils import call_vmapped_twice
from lalamo.utils.sharding import LogicalAxis


class _LoopedExperts(MixtureOfExperts):  # type: ignore[misc]
    """Applies every expert to every token. That costs as much as lalamo's own prefill."""

    def __call__(  # type: ignore[override]
        self, inputs: Float[Array, "batch tokens channels"], lengths_without_padding: None, **options: Any
    ) -> Float[Array, "batch tokens channels"]:
        config, sharding = self.config, self.sharding_config

        def project(linear: Linear) -> Array:
            return call_vmapped_twice(
                linear,
                inputs,
                forward_pass_config=options["forward_pass_config"].matmul_config,
                keychain=options["keychain"],
                added_sharding_axes=(sharding.resolve_axis(LogicalAxis.BATCH), None),
            )[0]

        route = partial(config.routing_function.call_unbatched, num_active=config.num_active_routed_experts)
        routed = jax.vmap(jax.vmap(route))(project(self.router)).expert_weights
        shared = jnp.ones_like(routed[..., :1]) if self.gate is None else jax.nn.sigmoid(project(self.gate))
        shares = jnp.concatenate([routed, *[shared] * config.num_shared_experts], axis=-1)

        def add_expert(total: Array, weighted_expert: tuple[DenseMLP, Array]) -> tuple[Array, None]:
            expert, share = weighted_expert[0], weighted_expert[1][..., None]
            # A token that is routed elsewhere must not count among this expert's inputs.
            return total + share * expert(jnp.where(share > 0, inputs, 0), **options), None

        def gathered(array: Array) -> object:
            return jax.sharding.reshard(array, sharding.make_sharding((None, *jax.typeof(array).sharding.spec[1:])))

        experts = jax.tree.map(gathered, self.experts)
        return jax.lax.scan(add_expert, jnp.zeros_like(inputs), (experts, jnp.moveaxis(shares, -1, 0)))[0]


def with_looped_experts(layer: TransformerLayer) -> TransformerLayer:
    return replace(layer, mlp=_LoopedExperts(**vars(layer.mlp))) if isinstance(layer.mlp, MixtureOfExperts) else layer
