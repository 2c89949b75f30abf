"""Running a block on what it has cached of each row's earlier tokens. Each row is at a position of its own.

An attention layer's cache holds each group's keys together, so that attention reads them where they lie. A recurrent
layer's cache is lalamo's own state.
"""

from dataclasses import replace
from functools import cache as memoized
from functools import partial
from typing import Any, NamedTuple, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int
from lalamo.initializer import EmptyInitializer
from lalamo.modules import DecoderForwardPassConfig, ForwardPassMode
from lalamo.modules.rope import PositionalEmbeddings
from lalamo.modules.token_mixer import MixerForwardPassConfig, StateLayerBase, TokenMixerBase, TokenMixerResult
from lalamo.modules.token_mixers.attention import Attention
from lalamo.modules.token_mixers.kv_cache import StaticKVCacheLayer
from lalamo.modules.transformer_layer import TransformerLayer, TransformerLayerConfig

from . import forward
from .attention import cudnn_attention, suits_cudnn, with_kernel
from .forward import Block, Network, SideInput


class KeysAndValues(NamedTuple):
    keys: Float[Array, "*batch groups capacity channels"]
    values: Float[Array, "*batch groups capacity channels"]


type Cache = KeysAndValues | StateLayerBase | None


class Span(NamedTuple):
    """Where each row's new tokens lie. Those after the first `length` are padding."""

    first: Int[Array, "*batch"]
    length: Int[Array, "*batch"]


def cache_shapes(network: Network, capacity: int) -> list[Cache]:
    """The shapes of one row's cache in each layer. A layer that reuses another's keys and values has None."""

    @memoized
    def shapes(config: TransformerLayerConfig) -> Cache:
        def empty() -> Cache:
            initializer = EmptyInitializer(forward.activation_dtype(), network.sharding)
            mixer = config.mixer_config.init(initializer, transformer.model_dim)
            state: StateLayerBase = mixer.init_static_state(capacity, forward.activation_dtype())
            if isinstance(state, StaticKVCacheLayer):
                return KeysAndValues(state.keys.swapaxes(0, 1), state.values.swapaxes(0, 1))
            return state

        return cast(Cache, jax.eval_shape(empty)) if config.kv_source_layer_index is None else None

    transformer = network.embeddings.config.transformer_config
    return list(map(shapes, transformer.layer_configs))


def zeros_for(rows: Int[Array, " rows"], shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Zeros of this shape for each of `rows`, split over the devices as those are."""
    return jnp.broadcast_to(jnp.zeros_like(rows, dtype).reshape(-1, *[1] * len(shape)), (len(rows), *shape))


@jax.jit
def run_cached(block: Block, hidden: Array, side_input: SideInput, span: Span, cache: Cache) -> tuple[Array, Cache]:
    """Runs a layer on new tokens, and returns its output and `cache` with those tokens added.

    A layer that reuses another's keys and values is given that layer's cache, to which they were added already.
    It is jitted so that a function of many equal layers traces only one.
    """
    assert isinstance(block.module, TransformerLayer)
    tokens = hidden.shape[1]
    config = DecoderForwardPassConfig.for_inference(ForwardPassMode.SINGLE_TOKEN) if tokens == 1 else None
    mixer: Any = _CachedMixer(block.module.mixer, block.fused_attention)
    hidden, state = replace(block, module=replace(block.module, mixer=mixer)).apply(
        hidden,
        span.first[:, None] + jnp.arange(tokens),
        side_input,
        _MixerState(cache, span),
        (config or forward.forward_config()).transformer_forward_pass_config,
    )
    assert isinstance(state, _MixerState)
    return hidden, state.cache


class _MixerState(StateLayerBase):
    cache: Cache
    span: Span


class _LalamoCache(StaticKVCacheLayer):
    """One row's `KeysAndValues`, as lalamo's attention layer takes them."""

    def extend(self, added_keys: Array, added_values: Array, added_length: object = None) -> Self:
        def write(cached: Array, added: Array) -> Array:
            added = added.astype(cached.dtype).swapaxes(0, 1)
            return jax.lax.dynamic_update_slice_in_dim(
                cached, added, self.current_length, 1, allow_negative_indices=False
            )

        return replace(self, keys=write(self.keys, added_keys), values=write(self.values, added_values))


class _CachedMixer(eqx.Module):
    """Takes the place of a layer's attention or recurrence. Like those, it is called on one row."""

    mixer: TokenMixerBase[Any, Any]
    fused_attention: bool = eqx.field(static=True)

    def __call__(
        self,
        inputs: Float[Array, "tokens channels"],
        rotary: PositionalEmbeddings | None,
        state: _MixerState,
        *,
        length_without_padding: None,
        forward_pass_config: MixerForwardPassConfig,
        **options: Any,
    ) -> TokenMixerResult[_MixerState]:
        mixer, cache, span = self.mixer, state.cache, state.span
        if not isinstance(mixer, Attention):
            count = span.length if len(inputs) > 1 else None
            outputs, updated = mixer(
                inputs, rotary, cache, length_without_padding=count, forward_pass_config=forward_pass_config, **options
            )
            updated = jax.tree.map(lambda new, old: new.astype(old.dtype), updated, cache)
            return TokenMixerResult(outputs, _MixerState(updated, span))
        assert isinstance(cache, KeysAndValues)
        is_fused = self.fused_attention and len(inputs) == 1 and suits_cudnn(mixer, cache.keys.shape[1], inputs.dtype)
        config = with_kernel(forward_pass_config, partial(_attend_fused if is_fused else _attend, mixer, span.first))
        # Padding is cached too. No real token attends to it, and later tokens overwrite it.
        view = _LalamoCache(has_sinks=False, keys=cache.keys, values=cache.values, current_length=span.first)
        outputs, extended = mixer(inputs, rotary, view, forward_pass_config=config, **options)
        assert extended is not None
        return TokenMixerResult(outputs, _MixerState(KeysAndValues(extended.keys, extended.values), span))


def _attend(mixer: Attention, first: Array, queries: Array, keys: Array, values: Array) -> Array:
    """Attention as two products, which read the cache in its own layout and dtype."""
    config, tokens, (groups, capacity, channels) = mixer.config, len(queries), keys.shape
    grouped = rearrange(queries, "tokens (groups heads) channels -> groups (heads tokens) channels", groups=groups)
    scores = jnp.einsum("gqc,gkc->gqk", grouped, keys, preferred_element_type=jnp.float32)
    scores *= channels**-0.5 if config.scale is None else config.scale
    if config.logit_soft_cap is not None:
        scores = jnp.tanh(scores / config.logit_soft_cap) * config.logit_soft_cap
    distances = first + jnp.arange(grouped.shape[1])[:, None] % tokens - jnp.arange(capacity)
    scores = jnp.where((distances >= 0) & (distances < (config.sliding_window_size or capacity)), scores, -jnp.inf)
    if mixer.sinks is None:
        weights = jax.nn.softmax(scores)
    else:
        # A sink takes its share of a head's attention, and has no value.
        sinks = jnp.repeat(mixer.sinks.astype(jnp.float32), tokens).reshape(groups, -1, 1)
        weights = jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, -1, keepdims=True), sinks))
    outputs = jnp.einsum("gqk,gkc->gqc", weights.astype(values.dtype), values)
    return rearrange(outputs, "groups (heads tokens) channels -> tokens (groups heads) channels", tokens=tokens)


def _attend_fused(mixer: Attention, first: Array, queries: Array, keys: Array, values: Array) -> Array:
    """One token's attention through cuDNN, which reads only as much of the cache as the row has filled."""
    # Each group is a sequence with one head, and its query heads are that sequence's tokens.
    groups, _, channels = keys.shape
    lengths = jnp.full(groups, first + 1)
    return cudnn_attention(
        queries.reshape(groups, -1, 1, channels),
        keys[:, :, None],
        values[:, :, None],
        scale=mixer.config.scale,
        query_seq_lengths=0 * lengths + queries.shape[1] // groups,
        key_value_seq_lengths=lengths,
    ).reshape(queries.shape)
