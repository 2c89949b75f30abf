"""What the teacher says: its answers to prompts, and its top-k distribution at every position."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder, DecoderForwardPassConfig, ForwardPassMode
from lalamo.modules.token_mixer import State

from .forward import activation_dtype, hidden_states, keychain, log_probabilities, map_chunks
from .mesh import batch_rows, put_batch, to_host
from .sequences import Sequences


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


@partial(jax.jit, static_argnames="top_k")
def target_step(decoder: Decoder, tokens: Int[Array, "batch tokens"], *, top_k: int) -> Targets:
    return map_chunks(lambda hidden: _top(log_probabilities(decoder, hidden), top_k), hidden_states(decoder, tokens))


@partial(jax.jit, static_argnames=("rows", "capacity"), keep_unused=True)
def empty_cache(decoder: Decoder, *, rows: int, capacity: int) -> State:
    return decoder.init_static_state(rows, capacity, activation_dtype())


@partial(jax.jit, static_argnames="top_k", donate_argnames="cache")
def decode_step(
    decoder: Decoder, cache: State, tokens: Int[Array, "batch 1"], positions: Int[Array, "batch 1"], *, top_k: int
) -> tuple[State | None, Targets]:
    result = decoder(
        tokens,
        positions,
        state=cache,
        return_updated_state=True,
        forward_pass_config=DecoderForwardPassConfig.for_inference(ForwardPassMode.SINGLE_TOKEN),
        keychain=keychain(decoder),
    )
    return result.updated_state, _top(jax.nn.log_softmax(result.logits.astype(jnp.float32)), top_k)


def score(decoder: Decoder, batch: Sequences, batch_size: int, top_k: int) -> Targets:
    sharding = decoder.sharding_config
    targets = target_step(decoder, put_batch(sharding, batch.tokens, batch_rows(sharding, batch_size)), top_k=top_k)
    return Targets(*(to_host(array)[: len(batch)] for array in targets))


def roll_out(
    decoder: Decoder,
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
    sharding = decoder.sharding_config
    rows = batch_rows(sharding, batch_size)
    tokens, lengths, writing = batch.tokens.copy(), batch.lengths.copy(), batch.unanswered
    generators = [np.random.default_rng([sampling.seed, sample]) for sample in samples]
    cache = empty_cache(decoder, rows=rows, capacity=tokens.shape[1])
    steps = []
    for position in range(tokens.shape[1] - 1):
        if not writing.any() and position >= lengths.max() - 1:
            break
        column = tokens[:, position : position + 1]
        cache, step = decode_step(
            decoder,
            cache,
            put_batch(sharding, column, rows),
            put_batch(sharding, np.full_like(column, position), rows),
            top_k=sampling.top_k,
        )
        step = Targets(*(to_host(array)[: len(batch)] for array in step))
        steps.append(step)
        for row in np.flatnonzero(writing & (lengths == position + 1)):
            log_probs = step.top_log_probs[row, 0]
            noise = sampling.temperature * generators[row].gumbel(size=len(log_probs))
            tokens[row, position + 1] = step.top_ids[row, 0, np.argmax(log_probs + noise)]
            lengths[row] += 1
            writing[row] = tokens[row, position + 1] not in stop_ids
        advance(position + 1)

    def join(columns: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.concatenate([*columns, *[np.zeros_like(columns[0])] * (tokens.shape[1] - len(columns))], axis=1)

    return Sequences(tokens, lengths, batch.starts), Targets(*map(join, zip(*steps, strict=True)))
