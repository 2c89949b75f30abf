"""The device's side of generation: the caches, and decoding and sampling from them.

The caches have a fixed number of rows, called slots. Each device holds an equal share of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from lalamo.modules import Decoder
from lalamo.utils.sharding import LogicalAxis

from ..runtime.compiled import compiled, current_rehearsal, size_bytes
from ..runtime.mesh import axis_size, is_on_cpu, put_batch, put_replicated, to_host
from . import forward
from .caches import Cache, Span, cache_shapes, run_cached, zeros_for
from .forward import Block, Network, SideInput
from .prefill import CHUNK, PromptRows, chunk_targets, prefill_layer
from .targets import Targets, targets_of

# How many tokens each slot decodes in a round. The host looks at one round's tokens while the next is decoded.
STEPS = 8
# In place of a slot's latest token: the one that it sampled last, which the host has not seen yet.
LAST_SAMPLED = -1
# The most layers that one compiled function decodes, which bounds the time to compile it. A GPU decodes a small layer
# in less time than a call takes, and a CPU does not.
_STAGE_LAYERS = {"cpu": 2, "gpu": 16}


class Cursor(NamedTuple):
    """Each slot's latest token, which is not cached yet, and its position."""

    tokens: Int[Array, " slots"]
    positions: Int[Array, " slots"]


class Randomness(NamedTuple):
    keys: UInt32[Array, "slots 2"]
    temperature: Float[Array, ""]


class Decoded(NamedTuple):
    """The tokens that were sampled, and the distributions that they were drawn from."""

    tokens: Int[Array | np.ndarray, "slots steps"]
    targets: Targets


zero_rows = compiled(static_argnames=("shape", "dtype"), keep_unused=True)(zeros_for)


@compiled(donate_argnames="caches")
def run_stage(
    blocks: Sequence[Block],
    hidden: Array,
    side_inputs: Sequence[SideInput],
    positions: Int[Array, " slots"],
    caches: Sequence[Cache],
    shared: dict[int, Cache],
) -> tuple[Array, list[Cache]]:
    """Runs consecutive layers on a token in each slot. `shared` has the earlier layers' caches that these reuse."""
    shared, updated = dict(shared), []
    for block, side_input, own in zip(blocks, side_inputs, caches, strict=True):
        source = own if block.shares_from is None else shared[block.shares_from]
        hidden, cache = run_cached(block, hidden, side_input, Span(positions, jnp.ones_like(positions)), source)
        updated.append(cache if block.shares_from is None else None)
        if block.shared_as is not None:
            shared[block.shared_as] = cache
    return hidden, updated


@compiled()
def embed_latest(embeddings: Decoder, cursor: Cursor, last_sampled: Array) -> tuple[Array, tuple[SideInput, ...]]:
    tokens = jnp.where(cursor.tokens == LAST_SAMPLED, last_sampled, cursor.tokens)
    activations, side_inputs = forward.embed_tokens.jitted(embeddings, tokens[:, None])
    return activations.hidden, side_inputs


@compiled(static_argnames=("top_k", "capacity"))
def sample(
    embeddings: Decoder, norm: Block, hidden: Array, cursor: Cursor, random: Randomness, *, top_k: int, capacity: int
) -> tuple[Cursor, Decoded]:
    """Draws each slot's next token from the top k, by adding Gumbel noise and taking the largest.

    The noise belongs to a token and not to its rank, so a rounding error that swaps two ranks changes nothing.
    """

    def noise(key: Array, position: Array, ids: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.vmap(lambda token: jax.random.gumbel(jax.random.fold_in(key, token)))(ids)

    targets = targets_of(embeddings, norm(forward.Activations(hidden, {}), None).hidden, top_k)
    ids, log_probs = cast(Array, targets.top_ids[:, 0]), targets.top_log_probs[:, 0]
    scores = log_probs + random.temperature * jax.vmap(noise)(random.keys, cursor.positions, ids)
    tokens = jnp.take_along_axis(ids, scores.argmax(-1, keepdims=True), -1)
    # A slot goes on decoding after its answer has ended, until the host looks.
    return Cursor(tokens[:, 0], jnp.minimum(cursor.positions + 1, capacity - 1)), Decoded(tokens, targets)


@compiled(static_argnames=("top_k", "capacity"), donate_argnames="caches")
def decode_loop(
    embeddings: Decoder,
    blocks: Sequence[Block],
    caches: list[Cache],
    cursor: Cursor,
    last_sampled: Int[Array, " slots"],
    random: Randomness,
    *,
    top_k: int,
    capacity: int,
) -> tuple[list[Cache], Cursor, Decoded]:
    """Decodes `STEPS` tokens in each slot, with the whole model as one stage."""

    def step(state: tuple[list[Cache], Cursor], _: None) -> tuple[tuple[list[Cache], Cursor], Decoded]:
        caches, cursor = state
        hidden, sides = embed_latest.jitted(embeddings, cursor, last_sampled)
        hidden, caches = run_stage.jitted(blocks[:-1], hidden, sides[:-1], cursor.positions, caches, {})
        cursor, decoded = sample.jitted(embeddings, blocks[-1], hidden, cursor, random, top_k=top_k, capacity=capacity)
        return (caches, cursor), decoded

    (caches, cursor), decoded = jax.lax.scan(step, (caches, cursor), length=STEPS)
    return caches, cursor, jax.tree.map(lambda array: array[:, :, 0].swapaxes(0, 1), decoded)


def stage_size(network: Network) -> int:
    """How many layers to decode in one call. Stages of the same structure share one compiled function."""
    sharding, layers = network.sharding, network.embeddings.config.transformer_config.layer_configs
    gathers_weights = min(axis_size(sharding, axis) for axis in (LogicalAxis.BATCH, LogicalAxis.MATRIX)) > 1
    if gathers_weights or not network.is_resident:
        return 1
    most = _STAGE_LAYERS["cpu" if is_on_cpu(sharding) else "gpu"]

    def cost(size: int) -> tuple[int, int]:
        """First the layers to compile beyond `most`, and then the calls in a step."""
        stages = [layers[first : first + size] for first in range(0, len(layers), size)]
        return max(most, sum(map(len, set(stages)))), len(stages)

    return min(range(1, min(most, len(layers)) + 1), key=cost)


def slot_bytes(network: Network, tokens: int) -> int:
    """The size of one slot's caches."""
    return size_bytes(cache_shapes(network, _capacity(tokens)))


def _capacity(tokens: int) -> int:
    return tokens + -tokens % CHUNK


class Slots:
    """The caches on the devices, for `count` sequences of up to `tokens` tokens."""

    def __init__(self, network: Network, count: int, tokens: int, top_k: int) -> None:
        self._network, self._capacity, self._top_k = network, _capacity(tokens), top_k
        self._stage_size, self._layers = stage_size(network), len(network.blocks) - 1
        # Indexed once, because a streamed network takes its last block as the start of a backward pass.
        self._norm = network.blocks[self._layers]
        rows, shapes = self._put(np.zeros(count, np.int32)), cache_shapes(network, self._capacity)
        self._caches: list[Cache] = jax.tree.map(lambda one: zero_rows(rows, shape=one.shape, dtype=one.dtype), shapes)
        self._last_sampled = rows

    def _put(self, array: np.ndarray) -> Array:
        return put_batch(self._network.sharding, array, len(array))

    def _run_layers(self, hidden: Array, sides: Sequence[SideInput], positions: Array) -> Array:
        """Runs all layers on one token in each slot, a stage in a call."""
        caches = self._caches
        for first in range(0, self._layers, self._stage_size):
            stage = slice(first, min(first + self._stage_size, self._layers))
            blocks = [self._network.blocks[index] for index in range(stage.start, stage.stop)]
            sources = {block.shares_from for block in blocks}
            shared = {index: caches[index] for index in sources if index is not None and index < first}
            hidden, caches[stage] = run_stage(blocks, hidden, sides[stage], positions, caches[stage], shared)
        return hidden

    def prefill(self, prompts: Sequence[np.ndarray], slots: np.ndarray, with_targets: bool) -> Targets | None:
        """Replaces what `slots` hold with these tokens, and gives the targets at each of them if asked to.

        The rows are split evenly over the devices, and `slots` numbers each device's own from zero.
        """
        network, lengths = self._network, np.array([len(prompt) for prompt in prompts], np.int32)
        tokens = np.stack([np.pad(prompt, (0, self._capacity - len(prompt))) for prompt in prompts])
        rows = PromptRows(self._put(lengths), self._put(slots))
        (hidden, _), sides = forward.embed_tokens(network.embeddings, self._put(tokens))
        shared: dict[int | None, Cache] = {None: None}
        for index in range(self._layers):
            block = network.blocks[index]
            hidden, self._caches[index], shared[index] = prefill_layer(
                block, hidden, sides[index], rows, self._caches[index], shared[block.shares_from]
            )
        if not with_targets:
            return None
        targets_at = partial(chunk_targets, network.embeddings, self._norm, hidden, top_k=self._top_k)
        firsts = range(0, max(1, int(lengths.max())), CHUNK)
        return _join([to_host(targets_at(put_replicated(network.sharding, np.array(at, np.int32)))) for at in firsts])

    def decode(
        self, tokens: np.ndarray, positions: np.ndarray, keys: np.ndarray, temperature: float
    ) -> Callable[[], Decoded]:
        """Starts a round of `STEPS` tokens in each slot after its latest, and returns a function that waits for it."""
        network, sizes = self._network, {"top_k": self._top_k, "capacity": self._capacity}
        cursor = Cursor(self._put(tokens), self._put(positions))
        random = Randomness(self._put(keys), put_replicated(network.sharding, np.array(temperature, np.float32)))
        if self._stage_size == self._layers and network.is_resident:
            self._caches, cursor, decoded = decode_loop(
                network.embeddings, network.blocks, self._caches, cursor, self._last_sampled, random, **sizes
            )
            parts = [decoded]
        else:
            parts = []
            for _ in range(1 if current_rehearsal() else STEPS):
                hidden, sides = embed_latest(network.embeddings, cursor, self._last_sampled)
                hidden = self._run_layers(hidden, sides, cursor.positions)
                cursor, decoded = sample(network.embeddings, self._norm, hidden, cursor, random, **sizes)
                parts.append(decoded)
        self._last_sampled = cursor.tokens
        return lambda: _join(to_host(parts))


def _join[Tree](parts: list[Tree]) -> Tree:
    """Joins trees of host arrays along their token axis."""
    return cast(Tree, jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *parts))
