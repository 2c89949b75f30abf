"""The forward pass, a block at a time, and the head, a chunk of tokens at a time.

Blocks of one kind share a compiled program, so a deep model compiles as fast as a shallow one. A backward pass keeps
only each block's input, and computes the rest again.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from lalamo.modules import Decoder, DecoderForwardPassConfig, Keychain
from lalamo.modules.normalization import Normalization
from lalamo.modules.rope import RoPE
from lalamo.modules.token_mixer import StateLayerBase
from lalamo.modules.transformer_layer import TransformerForwardPassConfig, TransformerLayer
from lalamo.modules.utils import call_vmapped, call_vmapped_twice
from lalamo.utils.sharding import LogicalAxis, ShardingConfig

from .attention import with_fused_attention
from .experts import with_plain_experts
from .steps import step

_CHUNK_TOKENS = 512

# A node's path from the decoder, or from a block's module, in lalamo's spelling: (".transformer", ".layers", "[0]").
type LayerPath = tuple[str, ...]
# What a model with per-layer embeddings gives each layer beside the hidden state.
type Extra = Float[Array, "batch tokens extra_channels"] | None


def forward_config() -> DecoderForwardPassConfig:
    # The training config has XLA attention. The Pallas kernel has no gradient.
    return DecoderForwardPassConfig.for_training()


def activation_dtype() -> jnp.dtype:
    return jnp.dtype(forward_config().embedding_forward_pass_config.activation_dtype)


def keychain(sharding: ShardingConfig) -> Keychain:
    """lalamo wants keys everywhere, and draws from them only for stochastic rounding."""
    return Keychain.init(0, sharding_config=sharding)


def positions_like(tokens: Array) -> Int[Array, "batch tokens"]:
    """`tokens` may have more axes, as a hidden state has."""
    zeros = jnp.zeros_like(tokens[(slice(None),) * 2 + (0,) * (tokens.ndim - 2)], jnp.int32)
    return zeros + jnp.arange(tokens.shape[1], dtype=jnp.int32)


def predicting(tokens: Array, lengths: Int[Array, " batch"]) -> Bool[Array, "batch tokens"]:
    """The positions that have a next token. Padding is on the right, so causal attention never sees it."""
    return positions_like(tokens) < lengths[:, None] - 1


class Carry(NamedTuple):
    hidden: Float[Array, "batch tokens channels"]
    # The keys and values that later layers use in place of their own, by the layer that made them.
    shared: dict[int, Any]


class Block(eqx.Module):
    """A transformer layer, or the norm after the last one."""

    module: TransformerLayer | Normalization
    rope: RoPE | None = None
    # Its index, if a later layer uses its keys and values.
    shared_as: int | None = eqx.field(static=True, default=None)
    fused_attention: bool = eqx.field(static=True, default=False)

    @property
    def shares_from(self) -> int | None:
        return self.module.config.kv_source_layer_index if isinstance(self.module, TransformerLayer) else None

    def __call__(self, carry: Carry, extra: Extra) -> Carry:
        config = forward_config().transformer_forward_pass_config
        if self.fused_attention and isinstance(self.module, TransformerLayer):
            config = with_fused_attention(config, self.module.mixer, carry.hidden)
        borrowed = None if self.shares_from is None else carry.shared[self.shares_from]
        hidden, state = self.apply(carry.hidden, positions_like(carry.hidden), extra, borrowed, config)
        return Carry(hidden, carry.shared | ({} if self.shared_as is None else {self.shared_as: state}))

    def apply(
        self, hidden: Array, positions: Array, extra: Extra, state: Any, config: TransformerForwardPassConfig
    ) -> tuple[Array, StateLayerBase | None]:
        if isinstance(self.module, Normalization):
            return call_vmapped_twice(self.module, hidden), None
        sharding, embeddings = self.module.sharding_config, None
        if self.rope is not None:
            embeddings = call_vmapped(
                self.rope, positions, added_sharding_axis=sharding.resolve_axis(LogicalAxis.BATCH)
            ).astype(config.mixer_forward_pass_config.rope_dtype)
        result = with_plain_experts(self.module)(
            hidden,
            embeddings,
            state=state,
            return_updated_state=state is not None or self.shared_as is not None,
            forward_pass_config=config,
            per_layer_input=extra,
            keychain=keychain(sharding),
        )
        return result.outputs, result.updated_state


class Network(NamedTuple):
    """A decoder taken apart."""

    # The decoder without its layers: the embeddings and the head.
    ends: Decoder
    blocks: list[Block]

    @classmethod
    def of(cls, decoder: Decoder, attention: str = "xla") -> Self:
        transformer = decoder.transformer
        sources = {layer.config.kv_source_layer_index for layer in transformer.layers}
        blocks = [
            Block(layer, transformer.ropes[rope] if rope >= 0 else None, index if index in sources else None)
            for index, (layer, rope) in enumerate(zip(transformer.layers, transformer.rope_indices, strict=True))
        ]
        blocks = [replace(block, fused_attention=attention == "cudnn") for block in blocks]
        ends = replace(decoder, transformer=None)  # type: ignore[arg-type]
        return cls(ends, [*blocks, Block(transformer.output_norm)])

    @property
    def sharding(self) -> ShardingConfig:
        return self.ends.sharding_config

    def block_path(self, index: int) -> LayerPath:
        return (".transformer", *((".output_norm",) if index == len(self.blocks) - 1 else (".layers", f"[{index}]")))

    def walk(self, tokens: Int[Array, "batch tokens"]) -> Iterator[tuple[Carry, Extra]]:
        """What each block is given, and last what the head is."""
        carry, extras = embed_step(self.ends, tokens)
        for block, extra in zip(self.blocks, extras, strict=True):
            yield carry, extra
            carry = block_step(block, carry, extra)
        yield carry, None

    def hidden_states(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens channels"]:
        for carry, _ in self.walk(tokens):
            hidden = carry.hidden
        return hidden


@step()
def embed_step(ends: Decoder, tokens: Int[Array, "batch tokens"]) -> tuple[Carry, tuple[Extra, ...]]:
    config, keys = forward_config().embedding_forward_pass_config, keychain(ends.sharding_config)
    hidden = ends.embedding.embed(tokens, forward_pass_config=config, keychain=keys)
    if ends.embedding_norm is not None:
        hidden = call_vmapped_twice(ends.embedding_norm, hidden)
    extras: tuple[Extra, ...] = (None,) * len(ends.config.transformer_config.layer_configs)
    if ends.per_layer_embedding is not None:
        extras = ends.per_layer_embedding(tokens, hidden, forward_pass_config=config.matmul_config, keychain=keys)
    return Carry(hidden, {}), (*extras, None)


@step()
def block_step(block: Block, carry: Carry, extra: Extra) -> Carry:
    return block(carry, extra)


@step()
def backward_step(block: Block, carry: Carry, extra: Extra, gradient: Carry) -> Carry:
    """From the gradient of a block's result to that of its input."""
    return jax.vjp(lambda carry: block(carry, extra), carry)[1](gradient)[0]


def head_gradient(carry: Carry, hidden_gradient: Array) -> Carry:
    return Carry(hidden_gradient, jax.tree.map(jnp.zeros_like, carry.shared))


def log_probabilities(
    ends: Decoder, hidden: Float[Array, "batch tokens channels"]
) -> Float[Array, "batch tokens vocabulary"]:
    logits = call_vmapped_twice(
        ends.embedding.readout,
        hidden,
        forward_pass_config=forward_config().embedding_forward_pass_config,
        keychain=keychain(ends.sharding_config),
        added_sharding_axes=(ends.sharding_config.resolve_axis(LogicalAxis.BATCH), None),
    )
    return jax.nn.log_softmax(logits.astype(jnp.float32))


def map_chunks(function: Callable[..., Any], *arrays: Any) -> Any:
    """Applies a position-wise `function` to (batch, tokens, ...) arrays, a chunk of the token axis at a time.

    Take gradients inside `function`, so that a chunk's logits are used at once and never kept.
    """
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

    return jax.tree.map(join, jax.lax.map(lambda chunk: function(*chunk), jax.tree.map(split, arrays)))


def pick(values: Float[Array, "batch tokens vocabulary"], ids: Int[Array, "batch tokens k"]) -> Array:
    return jnp.take_along_axis(values, ids, axis=-1)
