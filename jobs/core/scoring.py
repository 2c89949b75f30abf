"""Comparing a model with its original over the full vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder

from .forward import hidden_states, log_probabilities, map_chunks, pick, positions_like, predicting


class Scores(NamedTuple):
    kl: Float[Array, "..."]
    loss: Float[Array, "..."]
    original_loss: Float[Array, "..."]
    agreement: Float[Array, "..."]


# Apart from `score_step`, so that the one compiled forward pass serves both models.
hidden_step = jax.jit(hidden_states)


@jax.jit
def score_step(
    original: Decoder,
    candidate: Decoder,
    original_hidden: Float[Array, "batch tokens original_channels"],
    candidate_hidden: Float[Array, "batch tokens channels"],
    tokens: Int[Array, "batch tokens"],
    lengths: Int[Array, " batch"],
    starts: Int[Array, " batch"],
) -> Scores:
    """Sums over the positions that predict a row's own text, and so not its prompt."""

    def compare(original_hidden: Array, candidate_hidden: Array, following: Array) -> Scores:
        expected, actual = log_probabilities(original, original_hidden), log_probabilities(candidate, candidate_hidden)
        return Scores(
            kl=(jnp.exp(expected) * (expected - actual)).sum(-1),
            loss=-pick(actual, following[..., None])[..., 0],
            original_loss=-pick(expected, following[..., None])[..., 0],
            agreement=(expected.argmax(-1) == actual.argmax(-1)).astype(jnp.float32),
        )

    scores = map_chunks(compare, original_hidden, candidate_hidden, jnp.pad(tokens[:, 1:], ((0, 0), (0, 1))))
    counted = predicting(tokens, lengths) & (positions_like(tokens) >= starts[:, None] - 1)
    return Scores(*(jnp.where(counted, values, 0).sum() for values in scores))
