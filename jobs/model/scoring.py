"""Comparing a model with its original over the full vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float
from lalamo.modules import Decoder

from ..runtime.compiled import compiled
from ..runtime.mesh import put_batch
from .forward import Network, gather_tokens, has_next_token, log_probabilities, map_chunks, positions_like
from .sequences import Sequences


class Scores(NamedTuple):
    """KL(original || candidate), each model's cross-entropy, and how often they prefer the same token."""

    kl: Float[Array, "..."]
    loss: Float[Array, "..."]
    original_loss: Float[Array, "..."]
    agreement: Float[Array, "..."]


def compare(original: Network, model: Network, batch: Sequences, rows: int, width: int) -> tuple[Scores, list[Array]]:
    """Scores a batch, padded to `rows` rows and cut to `width` tokens.

    If the two models have the same depth and width, it also returns the summed hidden-state error after the embedding
    and after each block.
    """
    arrays = batch.tokens[:, :width], batch.lengths, batch.starts
    tokens, lengths, starts = (put_batch(original.sharding, array, rows) for array in arrays)
    networks, layer_errors = (original, model), []
    if len({(len(each.blocks), each.embeddings.embedding.model_dim) for each in networks}) > 1:
        hidden = [network.hidden_states(tokens) for network in networks]
    else:
        for inputs in zip(original.block_inputs(tokens), model.block_inputs(tokens), strict=True):
            hidden = [activations.hidden for activations, _ in inputs]
            layer_errors.append(hidden_state_error(hidden[0], hidden[1], lengths, starts))
    scores = sum_scores(original.embeddings, model.embeddings, hidden, tokens, lengths, starts)
    return scores, layer_errors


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
