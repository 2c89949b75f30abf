"""Makes lalamo's layers use cuDNN's fused attention, by wrapping lalamo's kernel when this module is imported.

The only lalamo kernel that has a gradient holds the whole matrix of attention scores in memory.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array
from lalamo.modules.token_mixer import MixerForwardPassConfig
from lalamo.modules.token_mixers import attention
from lalamo.modules.transformer_layer import TransformerForwardPassConfig

from ..runtime.compiled import current_rehearsal

_WIDEST_HEAD = 128


@dataclass(frozen=True)
class _Causal(MixerForwardPassConfig):
    """Marks a layer whose mask is the plain causal one. The kernel gets the mask only as an array, and cannot tell."""


def with_fused_attention(
    config: TransformerForwardPassConfig, mixer: object, hidden: Array
) -> TransformerForwardPassConfig:
    """The config marked for fused attention, or unchanged if cuDNN cannot compute this layer."""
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
    """Takes as much memory as cuDNN's kernel, forwards and backwards, and computes nothing useful.

    `launch check` compiles this in its place, because cuDNN cannot be compiled without a device.
    """
    queries, keys, values = jax.lax.optimization_barrier((queries, keys, values))
    return cast(Array, jax.lax.optimization_barrier(queries * (keys + values).sum()))


def _stand_in_forwards(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return (result := _stand_in(*inputs)), (*inputs, result)


def _stand_in_backwards(residuals: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    queries, keys, values, result, gradient = jax.lax.optimization_barrier((*residuals, gradient))
    workspace = jax.lax.optimization_barrier(jnp.stack([gradient * result, queries]).astype(jnp.float32))
    total = workspace.sum().astype(queries.dtype)
    return tuple(jax.lax.optimization_barrier((workspace[0].astype(queries.dtype), keys * total, values * total)))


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
