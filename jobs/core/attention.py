"""cuDNN's fused attention inside lalamo's layers. lalamo's only kernel with a gradient writes out every score."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from lalamo.modules.token_mixer import MixerForwardPassConfig
from lalamo.modules.token_mixers import attention
from lalamo.modules.transformer_layer import TransformerForwardPassConfig

from .steps import current_rehearsal

_WIDEST_HEAD = 128


@dataclass(frozen=True)
class _Causal(MixerForwardPassConfig):
    """Says that the mask is the plain causal one, which lalamo's kernels get only as an array."""


def with_fused_attention(config: TransformerForwardPassConfig, mixer: Any, hidden: Array) -> Any:
    """`config` itself for a layer that the kernel cannot compute."""
    tokens = hidden.shape[1]
    if (
        not isinstance(mixer, attention.Attention)
        or not mixer.config.is_causal
        or mixer.has_sinks
        or mixer.config.logit_soft_cap is not None
        or (mixer.config.sliding_window_size or tokens) < tokens
        or mixer.config.head_dim > _WIDEST_HEAD
        or mixer.config.head_dim % 8
        or tokens % 2
        or hidden.dtype != jnp.bfloat16
    ):
        return config
    return replace(config, mixer_forward_pass_config=_Causal(**vars(config.mixer_forward_pass_config)))


@jax.custom_vjp
def _stand_in(queries: Array, keys: Array, values: Array) -> Array:
    """It takes the kernel's memory, forwards and backwards. cuDNN itself cannot be compiled without a device."""
    queries, keys, values = jax.lax.optimization_barrier((queries, keys, values))
    return jax.lax.optimization_barrier(queries * (keys + values).sum())


def _stand_in_forwards(*given: Array) -> tuple[Array, Any]:
    return (result := _stand_in(*given)), (*given, result)


def _stand_in_backwards(kept: Any, gradient: Array) -> Any:
    queries, keys, values, result, gradient = jax.lax.optimization_barrier((*kept, gradient))
    workspace = jax.lax.optimization_barrier(jnp.stack([gradient * result, queries]).astype(jnp.float32))
    total = workspace.sum().astype(queries.dtype)
    return jax.lax.optimization_barrier((workspace[0].astype(queries.dtype), keys * total, values * total))


_stand_in.defvjp(_stand_in_forwards, _stand_in_backwards)

_lalamo_kernel = attention._attention_kernel


def _kernel(queries: Array, keys: Array, values: Array, **options: Any) -> Array:
    if not isinstance(options["forward_pass_config"], _Causal):
        return _lalamo_kernel(queries, keys, values, **options)
    if (rehearsal := current_rehearsal()) and not rehearsal.has_devices:
        return _stand_in(queries, keys, values)
    return jax.nn.dot_product_attention(
        queries, keys, values, scale=options["scale"], is_causal=True, implementation="cudnn"
    )


attention._attention_kernel = _kernel
