"""Running a teacher model: generating answers to prompts, and taking its top-k distribution at every position."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int
from lalamo.modules import DecoderForwardPassConfig, ForwardPassMode
from lalamo.modules.transformer_layer import TransformerLayer

from ..runtime.compiled import compiled
from ..runtime.mesh import batch_rows, put_batch, to_host
from . import forward
from .forward import Block, LayerState, Network, SideInput
from .sequences import Sequences
from .targets import Targets, teacher_targets, top_k_targets

__all__ = ["Sampling", "Targets", "roll_out", "teacher_targets", "top_k_targets"]


class Sampling(NamedTuple):
    top_k: int
    temperature: float
    seed: int


@compiled(static_argnames=("rows", "capacity"), keep_unused=True)
def empty_cache(block: Block, *, rows: int, capacity: int) -> LayerState:
    """A block's empty cache. The final norm has none, nor has a layer that reuses another's keys and values."""
    if not isinstance(block.module, TransformerLayer) or block.shares_from is not None:
        return None
    return block.module.init_static_state(rows, capacity, forward.activation_dtype())


@compiled(donate_argnames="cache")
def decode_block(
    block: Block, hidden: Array, positions: Array, side_input: SideInput, cache: LayerState, shared: LayerState
) -> tuple[Array, LayerState]:
    """Runs one token for each row through a block. `shared` is the cache that it reuses, if it has none itself."""
    config = DecoderForwardPassConfig.for_inference(ForwardPassMode.SINGLE_TOKEN).transformer_forward_pass_config
    hidden, updated = block.apply(hidden, positions, side_input, shared if cache is None else cache, config)
    return hidden, None if cache is None else updated


def _decode(network: Network, caches: list[LayerState], tokens: Int[Array, "batch 1"], positions: Array) -> Array:
    """Runs one position through all blocks, updates `caches` in place, and returns the final hidden state."""
    (hidden, _), side_inputs = forward.embed_tokens(network.embeddings, tokens)
    for index, (block, side_input) in enumerate(zip(network.blocks, side_inputs, strict=True)):
        shared = None if block.shares_from is None else caches[block.shares_from]
        hidden, caches[index] = decode_block(block, hidden, positions, side_input, caches[index], shared)
    return hidden


def roll_out(
    network: Network,
    batch: Sequences,
    samples: range,
    batch_size: int,
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    on_progress: Callable[[int], None] = lambda position: None,
) -> tuple[Sequences, Targets]:
    """Generates an answer for each row that has none, and returns the completed rows with the targets of all rows.

    All rows advance one position at a time. A row takes its next token from its own text while that lasts, so one
    compiled function serves prompts of any length. A row's random numbers depend only on its number in `samples`, and
    not on the batch or the shard.
    """
    sharding = network.sharding
    rows = batch_rows(sharding, batch_size)
    tokens, lengths, generating = batch.tokens.copy(), batch.lengths.copy(), batch.unanswered
    generators = [np.random.default_rng([sampling.seed, sample]) for sample in samples]
    caches = [empty_cache(block, rows=rows, capacity=tokens.shape[1]) for block in network.blocks]
    by_position = []
    for position in range(tokens.shape[1] - 1):
        if not generating.any() and position >= lengths.max() - 1:
            break
        column = tokens[:, position : position + 1]
        inputs = (put_batch(sharding, array, rows) for array in (column, np.full_like(column, position)))
        top = top_k_targets(network.embeddings, _decode(network, caches, *inputs), top_k=sampling.top_k)
        top = Targets(*(to_host(array)[: len(batch)] for array in top))
        by_position.append(top)
        for row in np.flatnonzero(generating & (lengths == position + 1)):
            log_probs = top.top_log_probs[row, 0]
            noise = sampling.temperature * generators[row].gumbel(size=len(log_probs))
            tokens[row, position + 1] = top.top_ids[row, 0, np.argmax(log_probs + noise)]
            lengths[row] += 1
            generating[row] = tokens[row, position + 1] not in stop_ids
        on_progress(position + 1)

    def join(columns: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.concatenate([*columns, *[np.zeros_like(columns[0])] * (tokens.shape[1] - len(columns))], axis=1)

    return replace(batch, tokens=tokens, lengths=lengths), Targets(*map(join, zip(*by_position, strict=True)))
