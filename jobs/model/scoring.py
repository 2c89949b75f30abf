"""Scoring a model on text, alone or against its original over the full vocabulary."""

from collections import deque
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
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
    """A value of each kind for each token that is predicted. The last three are None if there is no original."""

    # The cross-entropy, and whether the token was the model's first choice.
    loss: Any
    is_first_choice: Any
    # KL(original || model), the original's cross-entropy, and whether the two have the same first choice.
    kl: Any = None
    original_loss: Any = None
    agreement: Any = None


def compare(
    original: Network | None, model: Network, batches: Sequence[Sequences], rows: int, width: int
) -> tuple[list[Scores], np.ndarray]:
    """The `Scores` of each row of some batches, from its start. A batch is padded to `rows` and cut to `width` tokens.

    If the two models have the same depth and width, it also returns the summed hidden-state error after the embedding
    and after each block. All the batches go through a block before the next, so a streamed block is copied once.
    """
    placed = [
        [put_batch(model.sharding, array, rows) for array in (batch.tokens[:, :width], batch.lengths, batch.starts)]
        for batch in batches
    ]
    networks, layer_errors = [model] if original is None else [original, model], []
    passes = [_hidden_states(network, [tokens for tokens, _, _ in placed]) for network in networks]
    if original is None or len({(len(each.blocks), each.embeddings.embedding.model_dim) for each in networks}) > 1:
        hidden = [deque(states, maxlen=1)[0] for states in passes]
    else:
        for hidden in map(list, zip(*passes, strict=True)):
            pairs = zip(*hidden, placed, strict=True)
            layer_errors.append([hidden_state_error(ours, theirs, *batch[1:]) for ours, theirs, batch in pairs])
    embeddings = [network.embeddings for network in networks]
    scores = [token_scores(embeddings, states, batch[0]) for *states, batch in zip(*hidden, placed, strict=True)]
    scores, layer_errors = to_host((scores, layer_errors))
    by_row = [
        jax.tree.map(itemgetter((row, slice(start - 1, length - 1))), of_batch)
        for batch, of_batch in zip(batches, scores, strict=True)
        for row, (start, length) in enumerate(zip(batch.starts, batch.lengths, strict=True))
    ]
    return by_row, np.array([np.sum(each, dtype=np.float64) for each in layer_errors])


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
def token_scores(embeddings: Sequence[Decoder], hidden: Sequence[Array], tokens: Array) -> Scores:
    """The scores at every position of a batch, from final hidden states. The original's come first, if there is one."""

    def score_chunk(states: Sequence[Array], next_ids: Array) -> Scores:
        *others, actual = map(log_probabilities, embeddings, states)
        choice = actual.argmax(-1)
        scores = Scores(-gather_tokens(actual, next_ids[..., None])[..., 0], choice == next_ids)
        if not others:
            return scores
        (expected,) = others
        return scores._replace(
            kl=(jnp.exp(expected) * (expected - actual)).sum(-1),
            original_loss=-gather_tokens(expected, next_ids[..., None])[..., 0],
            agreement=expected.argmax(-1) == choice,
        )

    return map_chunks(score_chunk, hidden, jnp.pad(tokens[:, 1:], ((0, 0), (0, 1))))
