"""The forward pass, compiled one block at a time, and the output head, applied to a chunk of tokens at a time.

Blocks with the same structure share one compiled function, so a deep model compiles as fast as a shallow one. A
backward pass keeps only each block's input, and recomputes the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, cast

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

from ..runtime.compiled import compiled
from .attention import with_fused_attention
from .experts import with_routed_experts
from .layers import LayerPath

# The tokens of a chunk on each device. With fewer than about 300, a fast card waits for the head's weights to be read.
_CHUNK_TOKENS = 512

# A layer's KV cache or recurrent state, if it has one.
type LayerState = StateLayerBase | None
# A layer's second input in a model with per-layer embeddings, such as Gemma 4. Other models have None.
type SideInput = Float[Array, "batch tokens extra_channels"] | None


def forward_config() -> DecoderForwardPassConfig:
    # lalamo's training config uses XLA's attention. Its Pallas kernel has no gradient.
    return DecoderForwardPassConfig.for_training()


def activation_dtype() -> jnp.dtype:
    return jnp.dtype(forward_config().embedding_forward_pass_config.activation_dtype)


def keychain(sharding: ShardingConfig) -> Keychain:
    """A fixed set of random keys. lalamo requires them everywhere, but uses them only for stochastic rounding."""
    return Keychain.init(0, sharding_config=sharding)


def positions_like(tokens: Array) -> Int[Array, "batch tokens"]:
    """Each token's position, sharded like `tokens`, which may have further axes as a hidden state does."""
    zeros = jnp.zeros_like(tokens[(slice(None),) * 2 + (0,) * (tokens.ndim - 2)], jnp.int32)
    return zeros + jnp.arange(tokens.shape[1], dtype=jnp.int32)


def has_next_token(tokens: Array, lengths: Int[Array, " batch"]) -> Bool[Array, "batch tokens"]:
    """The positions that have a next token. Padding is on the right, so causal attention never sees it."""
    return positions_like(tokens) < lengths[:, None] - 1


class Activations(NamedTuple):
    """What one block passes to the next. Its gradient has the same structure."""

    hidden: Float[Array, "batch tokens channels"]
    # Keys and values that later layers reuse, by the index of the layer that computed them.
    shared: dict[int, LayerState]


type BlockInput = tuple[Activations, SideInput]


class Block(eqx.Module):
    """A transformer layer, or the norm after the last one."""

    module: TransformerLayer | Normalization
    rope: RoPE | None = None
    # This layer's index if a later layer reuses its keys and values, and otherwise None.
    shared_as: int | None = eqx.field(static=True, default=None)
    fused_attention: bool = eqx.field(static=True, default=False)

    @property
    def shares_from(self) -> int | None:
        """The index of the layer whose keys and values this one reuses, if any."""
        return self.module.config.kv_source_layer_index if isinstance(self.module, TransformerLayer) else None

    def __call__(self, activations: Activations, side_input: SideInput) -> Activations:
        config = forward_config().transformer_forward_pass_config
        if self.fused_attention and isinstance(self.module, TransformerLayer):
            config = with_fused_attention(config, self.module.mixer, activations.hidden)
        shared_state = None if self.shares_from is None else activations.shared[self.shares_from]
        positions = positions_like(activations.hidden)
        hidden, state = self.apply(activations.hidden, positions, side_input, shared_state, config)
        return Activations(hidden, activations.shared | ({} if self.shared_as is None else {self.shared_as: state}))

    def apply(
        self, hidden: Array, positions: Array, side: SideInput, state: LayerState, config: TransformerForwardPassConfig
    ) -> tuple[Array, LayerState]:
        """Runs the module on `state`, and returns the output and the new state."""
        if isinstance(self.module, Normalization):
            return call_vmapped_twice(self.module, hidden), None
        sharding, rotary = self.module.sharding_config, None
        if self.rope is not None:
            rotary = call_vmapped(
                self.rope, positions, added_sharding_axis=sharding.resolve_axis(LogicalAxis.BATCH)
            ).astype(config.mixer_forward_pass_config.rope_dtype)
        result = with_routed_experts(self.module)(
            hidden,
            rotary,
            state=state,
            return_updated_state=state is not None or self.shared_as is not None,
            forward_pass_config=config,
            per_layer_input=side,
            keychain=keychain(sharding),
        )
        return result.outputs, result.updated_state


class Network(NamedTuple):
    """A decoder split into parts that are compiled separately."""

    # The input embeddings and the output head, as a decoder whose layers are removed.
    embeddings: Decoder
    # Index or iterate these. A list or a slice of them would bring a streamed model onto the devices all at once.
    blocks: Sequence[Block]

    @classmethod
    def of(cls, decoder: Decoder, attention: str = "xla") -> Self:
        transformer = decoder.transformer
        sources = {layer.config.kv_source_layer_index for layer in transformer.layers}
        blocks = [
            Block(layer, transformer.ropes[rope] if rope >= 0 else None, index if index in sources else None)
            for index, (layer, rope) in enumerate(zip(transformer.layers, transformer.rope_indices, strict=True))
        ]
        blocks = [replace(block, fused_attention=attention == "cudnn") for block in blocks]
        embeddings = replace(decoder, transformer=None)  # type: ignore[arg-type]
        return cls(embeddings, [*blocks, Block(transformer.output_norm)])

    @property
    def sharding(self) -> ShardingConfig:
        return self.embeddings.sharding_config

    @property
    def is_resident(self) -> bool:
        """Whether all blocks stay on the devices. Otherwise some are copied there each time that they are used."""
        return isinstance(self.blocks, list | tuple)

    def block_path(self, index: int) -> LayerPath:
        return (".transformer", *((".output_norm",) if index == len(self.blocks) - 1 else (".layers", f"[{index}]")))

    def block_inputs(self, tokens: Int[Array, "batch tokens"]) -> Iterator[BlockInput]:
        """Runs the model, and yields the inputs of each block in turn, and lastly those of the head."""
        activations, side_inputs = embed_tokens(self.embeddings, tokens)
        for block, side_input in zip(self.blocks, side_inputs, strict=True):
            yield activations, side_input
            activations = run_block(block, activations, side_input)
        yield activations, None

    def hidden_states(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens channels"]:
        """The final hidden states, which the head turns into logits."""
        for activations, _ in self.block_inputs(tokens):
            hidden = activations.hidden
        return hidden


@compiled()
def embed_tokens(embeddings: Decoder, tokens: Int[Array, "batch tokens"]) -> tuple[Activations, tuple[SideInput, ...]]:
    """The first block's input, and the side input of every block."""
    config, keys = forward_config().embedding_forward_pass_config, keychain(embeddings.sharding_config)
    hidden = embeddings.embedding.embed(tokens, forward_pass_config=config, keychain=keys)
    if embeddings.embedding_norm is not None:
        hidden = call_vmapped_twice(embeddings.embedding_norm, hidden)
    side_inputs: tuple[SideInput, ...] = (None,) * len(embeddings.config.transformer_config.layer_configs)
    if (per_layer := embeddings.per_layer_embedding) is not None:
        side_inputs = per_layer(tokens, hidden, forward_pass_config=config.matmul_config, keychain=keys)
    return Activations(hidden, {}), (*side_inputs, None)


@compiled()
def run_block(block: Block, activations: Activations, side_input: SideInput) -> Activations:
    return block(activations, side_input)


@compiled()
def backpropagate_block(block: Block, inputs: BlockInput, gradient: Activations) -> Activations:
    """The gradient of a block's input, given the gradient of its output."""
    activations, side_input = inputs
    return cast(Activations, jax.vjp(partial(block, side_input=side_input), activations)[1](gradient)[0])


def head_gradient(activations: Activations, hidden_gradient: Array) -> Activations:
    """Starts a backward pass. The head reads only the hidden state, so shared keys and values get zeros."""
    return Activations(hidden_gradient, jax.tree.map(jnp.zeros_like, activations.shared))


def log_probabilities(
    embeddings: Decoder, hidden: Float[Array, "batch tokens channels"]
) -> Float[Array, "batch tokens vocabulary"]:
    logits = call_vmapped_twice(
        embeddings.embedding.readout,
        hidden,
        forward_pass_config=forward_config().embedding_forward_pass_config,
        keychain=keychain(embeddings.sharding_config),
        added_sharding_axes=(embeddings.sharding_config.resolve_axis(LogicalAxis.BATCH), None),
    )
    return jax.nn.log_softmax(logits.astype(jnp.float32))


def map_chunks[Result](function: Callable[..., Result], *arrays: object) -> Result:
    """Applies a position-wise `function` to (batch, tokens, ...) arrays, one chunk of the token axis at a time.

    Take gradients inside `function`, so that only one chunk's logits exist at any time.
    """
    first = jax.typeof(jax.tree.leaves(arrays)[0])
    batch, tokens, *_ = first.shape
    rows = batch if first.sharding.mesh.empty else first.sharding.shard_shape(first.shape)[0]
    chunks = -(-rows * tokens // max(_CHUNK_TOKENS, rows))
    if chunks == 1:
        return function(*arrays)
    width = -(-tokens // chunks)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, chunks * width - tokens)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(batch, chunks, width, *array.shape[2:]).swapaxes(0, 1)

    def join(array: Array) -> Array:
        return array.swapaxes(0, 1).reshape(batch, chunks * width, *array.shape[3:])[:, :tokens]

    results = jax.lax.map(lambda chunk: function(*chunk), jax.tree.map(split, arrays))
    return cast(Result, jax.tree.map(join, results))


def gather_tokens(values: Float[Array, "batch tokens vocabulary"], ids: Int[Array, "batch tokens k"]) -> Array:
    return jnp.take_along_axis(values, ids, axis=-1)
