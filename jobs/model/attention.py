"""Makes lalamo's layers use cuDNN's fused attention, by wrapping lalamo's kernel when this module is imported.

The only lalamo kernel that has a gradient holds the whole matrix of attention scores in memory.
"""

from collections.abc import Callable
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


@dataclass(frozen=True, kw_only=True)
class _Replaced(MixerForwardPassConfig):
    kernel: Callable[[Array, Array, Array], Array]


def with_kernel(
    config: MixerForwardPassConfig, kernel: Callable[[Array, Array, Array], Array]
) -> MixerForwardPassConfig:
    """The config with which a layer calls `kernel(queries, keys, values)` in place of lalamo's attention."""
    return _Replaced(**vars(config), kernel=kernel)


def suits_cudnn(mixer: object, tokens: int, dtype: jnp.dtype) -> bool:
    """Whether cuDNN can compute this layer's attention over sequences of up to `tokens`."""
    return (
        isinstance(mixer, attention.Attention)
        and mixer.config.is_causal
        and not mixer.has_sinks
        and mixer.config.logit_soft_cap is None
        and (mixer.config.sliding_window_size or tokens) >= tokens
        and mixer.config.head_dim <= _WIDEST_HEAD
        and mixer.config.head_dim % 8 == 0
        and tokens % 2 == 0
        and dtype == jnp.bfloat16
    )


def cudnn_attention(queries: Array, keys: Array, values: Array, **options: Any) -> Array:
    """`jax.nn.dot_product_attention` through cuDNN, or a stand-in for it in a rehearsal without the card."""
    if (rehearsal := current_rehearsal()) and not rehearsal.has_devices:
        return _stand_in(queries, keys, values)
    return cast(Array, jax.nn.dot_product_attention(queries, keys, values, implementation="cudnn", **options))


def with_fused_attention(
    config: TransformerForwardPassConfig, mixer: object, hidden: Array
) -> TransformerForwardPassConfig:
    """The config marked for fused attention, or unchanged if cuDNN cannot compute this layer."""
    if not suits_cudnn(mixer, hidden.shape[1], hidden.dtype):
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
    config = options["forward_pass_config"]
    if isinstance(config, _Replaced):
        return config.kernel(queries, keys, values)
    if isinstance(config, _Causal):
        return cudnn_attention(queries, keys, values, scale=options["scale"], is_causal=True)
    return _lalamo_kernel(queries, keys, values, **options)


attention._attention_kernel = _kernel
