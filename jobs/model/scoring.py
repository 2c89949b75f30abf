"""Comparing a model with its original over the full vocabulary."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from lalamo.modules import Decoder

from ..runtime.compiled import compiled
from ..runtime.mesh import put_batch, to_host
from .forward import (
    Network,
    embed_tokens,
    gather_tokens,
    has_next_token,
    log_probabilities,
    map_chunks,
    positions_like,
    run_block,
)
from .sequences import Sequences


class Scores(NamedTuple):
    """KL(original || candidate), each model's cross-entropy, and how often they prefer the same token."""

    kl: Float[Array, "..."]
    loss: Float[Array, "..."]
    original_loss: Float[Array, "..."]
    agreement: Float[Array, "..."]


def compare(
    original: Network, model: Network, batches: Sequence[Sequences], rows: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sums of the `Scores` of some batches, each padded to `rows` rows and cut to `width` tokens.

    If the two models have the same depth and width, it also returns the summed hidden-state error after the embedding
    and after each block. All the batches go through a block before the next, so a streamed block is copied once.
    """
    placed = [
        [put_batch(original.sharding, array, rows) for array in (batch.tokens[:, :width], batch.lengths, batch.starts)]
        for batch in batches
    ]
    networks, layer_errors = (original, model), []
    passes = [_hidden_states(network, [tokens for tokens, _, _ in placed]) for network in networks]
    if len({(len(each.blocks), each.embeddings.embedding.model_dim) for each in networks}) > 1:
        hidden = [deque(states, maxlen=1)[0] for states in passes]
    else:
        for hidden in map(list, zip(*passes, strict=True)):
            pairs = zip(*hidden, placed, strict=True)
            layer_errors.append([hidden_state_error(ours, theirs, *batch[1:]) for ours, theirs, batch in pairs])
    scores = [
        sum_scores(original.embeddings, model.embeddings, [ours, theirs], *batch)
        for ours, theirs, batch in zip(*hidden, placed, strict=True)
    ]
    scores, layer_errors = to_host((scores, layer_errors))
    return np.sum(scores, 0, np.float64), np.array([np.sum(each, dtype=np.float64) for each in layer_errors])


def _hidden_states(network: Network, batches: Sequence[Array]) -> Iterator[list[Array]]:
    """The hidden state of each batch of tokens, after the embedding and then after each block.

    It is one list, whose entries are replaced one at a time so that a batch's last state is freed at once.
    """
    activations, side_inputs = map(
        list, zip(*(embed_tokens(network.embeddings, each) for each in batches), strict=True)
    )
    hidden = [each.hidden for each in activations]
    yield hidden
    for index, block in enumerate(network.blocks):
        for batch, side_input in enumerate(side_inputs):
            activations[batch] = run_block(block, activations[batch], side_input[index])
            hidden[batch] = activations[batch].hidden
        yield hidden


def _is_scored(tokens: Array, lengths: Array, starts: Array) -> Array:
    return has_next_token(tokens, lengths) & (positions_like(tokens) >= starts[:, None] - 1)


@compiled()
def hidden_state_error(original: Array, candidate: Array, lengths: Array, starts: Array) -> Float[Array, ""]:
    """The distance between the two hidden states relative to the original's norm, summed over scored tokens."""
    original, candidate = original.astype(jnp.float32), candidate.astype(jnp.float32)
    errors = jnp.linalg.norm(candidate - original, axis=-1) / jnp.maximum(jnp.linalg.norm(original, axis=-1), 1e-20)
    return jnp.where(_is_scored(original, lengths, starts), errors, 0).sum()


@compiled()
def sum_scores(
    original: Decoder, candidate: Decoder, hidden: Sequence[Array], tokens: Array, lengths: Array, starts: Array
) -> Scores:
    """The scores summed over a batch, from the final `hidden` states of the original and of the candidate.

    Positions that predict a token of the prompt are left out.
    """

    def score_chunk(original_hidden: Array, candidate_hidden: Array, next_ids: Array) -> Scores:
        expected, actual = log_probabilities(original, original_hidden), log_probabilities(candidate, candidate_hidden)
        return Scores(
            kl=(jnp.exp(expected) * (expected - actual)).sum(-1),
            loss=-gather_tokens(actual, next_ids[..., None])[..., 0],
            original_loss=-gather_tokens(expected, next_ids[..., None])[..., 0],
            agreement=(expected.argmax(-1) == actual.argmax(-1)).astype(jnp.float32),
        )

    scores = map_chunks(score_chunk, *hidden, jnp.pad(tokens[:, 1:], ((0, 0), (0, 1))))
    return Scores(*(jnp.where(_is_scored(tokens, lengths, starts), values, 0).sum() for values in scores))
