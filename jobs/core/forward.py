"""The forward pass, split before the head so that logits exist for only a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from lalamo.modules import Decoder, DecoderForwardPassConfig, Keychain
from lalamo.modules.utils import call_vmapped_twice
from lalamo.utils.sharding import LogicalAxis

_CHUNK_TOKENS = 512


def forward_config() -> DecoderForwardPassConfig:
    # The training config has XLA attention. The Pallas kernel has no gradient.
    return DecoderForwardPassConfig.for_training()


def activation_dtype() -> jnp.dtype:
    return jnp.dtype(forward_config().embedding_forward_pass_config.activation_dtype)


def keychain(decoder: Decoder) -> Keychain:
    """lalamo wants keys everywhere, and draws from them only for stochastic rounding."""
    return Keychain.init(0, sharding_config=decoder.sharding_config)


def positions_like(tokens: Int[Array, "batch tokens"]) -> Int[Array, "batch tokens"]:
    return jnp.zeros_like(tokens) + jnp.arange(tokens.shape[1], dtype=tokens.dtype)


def predicting(tokens: Int[Array, "batch tokens"], lengths: Int[Array, " batch"]) -> Bool[Array, "batch tokens"]:
    """The positions that have a next token. Padding is on the right, so causal attention never sees it."""
    return positions_like(tokens) < lengths[:, None] - 1


def hidden_states(decoder: Decoder, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens channels"]:
    # The compiler drops the logits and the rest of the trace, since nothing uses them.
    trace = decoder(
        tokens,
        positions_like(tokens),
        return_activation_trace=True,
        forward_pass_config=forward_config(),
        keychain=keychain(decoder),
    ).activation_trace
    assert trace is not None
    return trace.output_norm


def log_probabilities(
    decoder: Decoder, hidden: Float[Array, "batch tokens channels"]
) -> Float[Array, "batch tokens vocabulary"]:
    logits = call_vmapped_twice(
        decoder.embedding.readout,
        hidden,
        forward_pass_config=forward_config().embedding_forward_pass_config,
        keychain=keychain(decoder),
        added_sharding_axes=(decoder.sharding_config.resolve_axis(LogicalAxis.BATCH), None),
    )
    return jax.nn.log_softmax(logits.astype(jnp.float32))


def map_chunks(function: Callable[..., Any], *arrays: Any) -> Any:
    """Applies a position-wise `function` to (batch, tokens, ...) arrays, a chunk of the token axis at a time."""
    batch, tokens, *_ = jax.tree.leaves(arrays)[0].shape
    chunks = -(-batch * tokens // max(_CHUNK_TOKENS, batch))
    if chunks == 1:
        return function(*arrays)
    width = -(-tokens // chunks)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, chunks * width - tokens)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(batch, chunks, width, *array.shape[2:]).swapaxes(0, 1)

    def join(array: Array) -> Array:
        return array.swapaxes(0, 1).reshape(batch, chunks * width, *array.shape[3:])[:, :tokens]

    # Under a gradient, each chunk's logits are computed again instead of being kept.
    results = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), jax.tree.map(split, arrays))
    return jax.tree.map(join, results)


def pick(values: Float[Array, "batch tokens vocabulary"], ids: Int[Array, "batch tokens k"]) -> Array:
    return jnp.take_along_axis(values, ids, axis=-1)
