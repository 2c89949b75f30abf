"""What the teacher says: its answers to prompts, and its top-k distribution at every position."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder, DecoderForwardPassConfig, ForwardPassMode
from lalamo.modules.transformer_layer import TransformerLayer

from .forward import Block, Extra, Network, activation_dtype, embed_step, log_probabilities, map_chunks
from .mesh import batch_rows, put_batch, to_host
from .sequences import Sequences
from .steps import step


class Targets(NamedTuple):
    """Log-probabilities are under the full softmax, so `tail_mass` is the probability of all the other tokens."""

    top_ids: Int[Array | np.ndarray, "batch tokens k"]
    top_log_probs: Float[Array | np.ndarray, "batch tokens k"]
    tail_mass: Float[Array | np.ndarray, "batch tokens"]


class Sampling(NamedTuple):
    top_k: int
    temperature: float
    seed: int


def _top(log_probs: Float[Array, "batch tokens vocabulary"], top_k: int) -> Targets:
    top_log_probs, top_ids = jax.lax.top_k(log_probs, min(top_k, log_probs.shape[-1]))
    return Targets(top_ids, top_log_probs, jnp.maximum(1 - jnp.exp(top_log_probs).sum(-1), 0))


@step(static_argnames="top_k")
def target_step(ends: Decoder, hidden: Float[Array, "batch tokens channels"], *, top_k: int) -> Targets:
    return map_chunks(lambda hidden: _top(log_probabilities(ends, hidden), top_k), hidden)


@step(static_argnames=("rows", "capacity"), keep_unused=True)
def empty_cache(block: Block, *, rows: int, capacity: int) -> Any:
    if not isinstance(block.module, TransformerLayer) or block.shares_from is not None:
        return None
    return block.module.init_static_state(rows, capacity, activation_dtype())


@step(donate_argnames="cache")
def decode_step(
    block: Block, hidden: Array, positions: Int[Array, "batch 1"], extra: Extra, cache: Any, borrowed: Any
) -> tuple[Array, Any]:
    config = DecoderForwardPassConfig.for_inference(ForwardPassMode.SINGLE_TOKEN).transformer_forward_pass_config
    hidden, updated = block.apply(hidden, positions, extra, borrowed if cache is None else cache, config)
    return hidden, None if cache is None else updated


def _decode(network: Network, caches: list[Any], tokens: Int[Array, "batch 1"], positions: Array) -> Array:
    """Updates `caches`."""
    (hidden, _), extras = embed_step(network.ends, tokens)
    for index, (block, extra) in enumerate(zip(network.blocks, extras, strict=True)):
        borrowed = None if block.shares_from is None else caches[block.shares_from]
        hidden, caches[index] = decode_step(block, hidden, positions, extra, caches[index], borrowed)
    return hidden


def score(network: Network, batch: Sequences, batch_size: int, top_k: int) -> Targets:
    tokens = put_batch(network.sharding, batch.tokens, batch_rows(network.sharding, batch_size))
    targets = target_step(network.ends, network.hidden_states(tokens), top_k=top_k)
    return Targets(*(to_host(array)[: len(batch)] for array in targets))


def roll_out(
    network: Network,
    batch: Sequences,
    samples: range,
    batch_size: int,
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    advance: Callable[[int], None],
) -> tuple[Sequences, Targets]:
    """Answers the unanswered rows, and scores all of them on the way.

    All rows step through the positions together, each taking its given token while it has one. So one compiled step
    serves prompts of any length. A row's random numbers depend on its sample number, and not on the batch or shard.
    """
    sharding = network.sharding
    rows = batch_rows(sharding, batch_size)
    tokens, lengths, writing = batch.tokens.copy(), batch.lengths.copy(), batch.unanswered
    generators = [np.random.default_rng([sampling.seed, sample]) for sample in samples]
    caches = [empty_cache(block, rows=rows, capacity=tokens.shape[1]) for block in network.blocks]
    steps = []
    for position in range(tokens.shape[1] - 1):
        if not writing.any() and position >= lengths.max() - 1:
            break
        column = tokens[:, position : position + 1]
        given = (put_batch(sharding, array, rows) for array in (column, np.full_like(column, position)))
        top = target_step(network.ends, _decode(network, caches, *given), top_k=sampling.top_k)
        top = Targets(*(to_host(array)[: len(batch)] for array in top))
        steps.append(top)
        for row in np.flatnonzero(writing & (lengths == position + 1)):
            log_probs = top.top_log_probs[row, 0]
            noise = sampling.temperature * generators[row].gumbel(size=len(log_probs))
            tokens[row, position + 1] = top.top_ids[row, 0, np.argmax(log_probs + noise)]
            lengths[row] += 1
            writing[row] = tokens[row, position + 1] not in stop_ids
        advance(position + 1)

    def join(columns: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.concatenate([*columns, *[np.zeros_like(columns[0])] * (tokens.shape[1] - len(columns))], axis=1)

    return replace(batch, tokens=tokens, lengths=lengths), Targets(*map(join, zip(*steps, strict=True)))
