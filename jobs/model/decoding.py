"""The device's side of generation: reading prompts into the caches, and decoding and sampling from them.

The caches have a fixed number of rows, called slots. Each device holds an equal share of them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from lalamo.modules import Decoder
from lalamo.utils.sharding import LogicalAxis

from ..runtime.compiled import compiled, current_rehearsal, size_bytes
from ..runtime.mesh import axis_size, put_batch, put_replicated, to_host
from . import forward
from .caches import Cache, Span, cache_shapes, run_cached
from .forward import Block, Network, SideInput
from .targets import Targets, targets_of, top_k_targets

# Prompts are read this many tokens at a time, so that one compiled function serves all lengths.
PROMPT_CHUNK = 64
# How many tokens each slot decodes before the host looks at them.
STEPS = 16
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


@compiled(static_argnames=("shape", "dtype"), keep_unused=True)
def zero_rows(rows: Int[Array, " rows"], *, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Zeros of this shape for each of `rows`, split over the devices as those are."""
    return jnp.broadcast_to(jnp.zeros_like(rows, dtype).reshape(-1, *[1] * len(shape)), (len(rows), *shape))


@compiled(donate_argnames="caches")
def run_stage(
    blocks: Sequence[Block],
    hidden: Array,
    side_inputs: Sequence[SideInput],
    first: Int[Array, " rows"],
    count: Int[Array, " rows"],
    caches: Sequence[Cache],
    shared: dict[int, Cache],
) -> tuple[Array, list[Cache]]:
    """Runs consecutive layers on new tokens. `shared` has the caches of earlier layers that these reuse."""
    shared, updated = dict(shared), []
    for block, side_input, own in zip(blocks, side_inputs, caches, strict=True):
        source = own if block.shares_from is None else shared[block.shares_from]
        hidden, cache = run_cached(block, hidden, side_input, Span(first, count), source)
        updated.append(cache if block.shares_from is None else None)
        if block.shared_as is not None:
            shared[block.shared_as] = cache
    return hidden, updated


@compiled(static_argnames="sharding", donate_argnames="cache")
def fill_slots(cache: Cache, rows: Cache, slots: Int[Array, " rows"], *, sharding: jax.NamedSharding) -> Cache:
    """Each device copies its `rows` into its own `slots`. A row whose slot does not exist is dropped."""

    @partial(jax.shard_map, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    def fill(cache: Cache, rows: Cache, slots: Array) -> Any:
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), cache, rows)

    return cast(Cache, fill(cache, rows, slots))


@compiled()
def embed_latest(embeddings: Decoder, cursor: Cursor) -> tuple[Array, tuple[SideInput, ...]]:
    activations, side_inputs = forward.embed_tokens.jitted(embeddings, cursor.tokens[:, None])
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
    random: Randomness,
    *,
    top_k: int,
    capacity: int,
) -> tuple[list[Cache], Decoded]:
    """Decodes `STEPS` tokens in each slot, with the whole model as one stage."""

    def step(state: tuple[list[Cache], Cursor], _: None) -> tuple[tuple[list[Cache], Cursor], Decoded]:
        caches, cursor = state
        hidden, sides = embed_latest.jitted(embeddings, cursor)
        ones = jnp.ones_like(cursor.positions)
        hidden, caches = run_stage.jitted(blocks[:-1], hidden, sides[:-1], cursor.positions, ones, caches, {})
        cursor, decoded = sample.jitted(embeddings, blocks[-1], hidden, cursor, random, top_k=top_k, capacity=capacity)
        return (caches, cursor), decoded

    (caches, _), decoded = jax.lax.scan(step, (caches, cursor), length=STEPS)
    return caches, jax.tree.map(lambda array: array[:, :, 0].swapaxes(0, 1), decoded)


def stage_size(network: Network) -> int:
    """How many layers to decode in one call. Stages of the same structure share one compiled function."""
    sharding, layers = network.sharding, network.embeddings.config.transformer_config.layer_configs
    gathers_weights = min(axis_size(sharding, axis) for axis in (LogicalAxis.BATCH, LogicalAxis.MATRIX)) > 1
    if gathers_weights or not network.is_resident:
        return 1
    most = _STAGE_LAYERS["cpu" if sharding.mesh.devices.flat[0].platform == "cpu" else "gpu"]

    def cost(size: int) -> tuple[int, int]:
        """First the layers to compile beyond `most`, and then the calls in a step."""
        stages = [layers[first : first + size] for first in range(0, len(layers), size)]
        return max(most, sum(map(len, set(stages)))), len(stages)

    return min(range(1, min(most, len(layers)) + 1), key=cost)


def slot_bytes(network: Network, tokens: int) -> int:
    """The size of one slot's caches."""
    return size_bytes(cache_shapes(network, _capacity(tokens)))


def _capacity(tokens: int) -> int:
    return tokens + -tokens % PROMPT_CHUNK


class Slots:
    """The caches on the devices, for `count` sequences of up to `tokens` tokens."""

    def __init__(self, network: Network, count: int, tokens: int, top_k: int) -> None:
        self._network, self._capacity, self._top_k = network, _capacity(tokens), top_k
        self._stage_size, self._layers = stage_size(network), len(network.blocks) - 1
        self._shapes = cache_shapes(network, self._capacity)
        self._caches = self._new_caches(count)

    def _new_caches(self, rows: int) -> list[Cache]:
        like = self._put(np.zeros(rows, np.int32))
        return list(jax.tree.map(lambda one: zero_rows(like, shape=one.shape, dtype=one.dtype), self._shapes))

    def _put(self, array: np.ndarray) -> Array:
        return put_batch(self._network.sharding, array, len(array))

    def _run_layers(
        self, hidden: Array, sides: Sequence[SideInput], span: Span, caches: list[Cache], stage_size: int
    ) -> Array:
        """Runs all layers, `stage_size` in a call, and replaces the items of `caches`."""
        for first in range(0, self._layers, stage_size):
            stage = slice(first, min(first + stage_size, self._layers))
            blocks = [self._network.blocks[index] for index in range(stage.start, stage.stop)]
            sources = {block.shares_from for block in blocks}
            shared = {index: caches[index] for index in sources if index is not None and index < first}
            hidden, caches[stage] = run_stage(blocks, hidden, sides[stage], *span, caches[stage], shared)
        return hidden

    def prefill(self, prompts: Sequence[np.ndarray], slots: np.ndarray, with_targets: bool) -> Targets | None:
        """Replaces what `slots` hold with these tokens, and gives the targets at each of them if asked to.

        The rows are split evenly over the devices, and `slots` numbers each device's own from zero.
        """
        network, lengths = self._network, np.array([len(prompt) for prompt in prompts], np.int32)
        width = _capacity(max(1, int(lengths.max())))
        tokens = np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts])
        caches, chunks = self._new_caches(len(prompts)), []
        for first in range(0, width, PROMPT_CHUNK):
            span = Span(self._put(np.full_like(lengths, first)), self._put((lengths - first).clip(0, PROMPT_CHUNK)))
            inputs, sides = forward.embed_tokens(network.embeddings, self._put(tokens[:, first : first + PROMPT_CHUNK]))
            hidden = self._run_layers(inputs.hidden, sides, span, caches, 1)
            if with_targets:
                hidden = forward.run_block(network.blocks[self._layers], forward.Activations(hidden, {}), None).hidden
                chunks.append(top_k_targets(network.embeddings, hidden, top_k=self._top_k))
        places, sharding = self._put(slots), network.sharding.resolve_sharding([LogicalAxis.BATCH])
        for index, rows in enumerate(caches):
            if rows is not None:
                self._caches[index] = fill_slots(self._caches[index], rows, places, sharding=sharding)
        return _join(to_host(chunks)) if with_targets else None

    def decode(self, tokens: np.ndarray, positions: np.ndarray, keys: np.ndarray, temperature: float) -> Decoded:
        """Decodes `STEPS` tokens in each slot after its latest. The host waits only once, at the end."""
        network, sizes = self._network, {"top_k": self._top_k, "capacity": self._capacity}
        cursor = Cursor(self._put(tokens), self._put(positions))
        random = Randomness(self._put(keys), put_replicated(network.sharding, np.array(temperature, np.float32)))
        if self._stage_size == self._layers and network.is_resident:
            blocks = [network.blocks[index] for index in range(self._layers + 1)]
            self._caches, decoded = decode_loop(network.embeddings, blocks, self._caches, cursor, random, **sizes)
            return to_host(decoded)
        ones, steps = self._put(np.ones_like(positions)), []
        for _ in range(1 if current_rehearsal() else STEPS):
            hidden, sides = embed_latest(network.embeddings, cursor)
            hidden = self._run_layers(hidden, sides, Span(cursor.positions, ones), self._caches, self._stage_size)
            cursor, decoded = sample(network.embeddings, network.blocks[self._layers], hidden, cursor, random, **sizes)
            steps.append(decoded)
        return _join(to_host(steps))


def _join[Tree](parts: list[Tree]) -> Tree:
    """Joins trees of host arrays along their token axis."""
    return cast(Tree, jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *parts))
