"""Comparing a model with its original over the full vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder

from .forward import Network, log_probabilities, map_chunks, pick, positions_like, predicting
from .mesh import put_batch
from .sequences import Sequences


class Scores(NamedTuple):
    kl: Float[Array, "..."]
    loss: Float[Array, "..."]
    original_loss: Float[Array, "..."]
    agreement: Float[Array, "..."]


def compare(original: Network, candidate: Network, batch: Sequences, rows: int, width: int) -> Scores:
    arrays = batch.tokens[:, :width], batch.lengths, batch.starts
    tokens, *bounds = (put_batch(original.sharding, array, rows) for array in arrays)
    hidden = (network.hidden_states(tokens) for network in (original, candidate))
    return score_step(original.ends, candidate.ends, *hidden, tokens, *bounds)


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

    def of_chunk(original_hidden: Array, candidate_hidden: Array, following: Array) -> Scores:
        expected, actual = log_probabilities(original, original_hidden), log_probabilities(candidate, candidate_hidden)
        return Scores(
            kl=(jnp.exp(expected) * (expected - actual)).sum(-1),
            loss=-pick(actual, following[..., None])[..., 0],
            original_loss=-pick(expected, following[..., None])[..., 0],
            agreement=(expected.argmax(-1) == actual.argmax(-1)).astype(jnp.float32),
        )

    scores = map_chunks(of_chunk, original_hidden, candidate_hidden, jnp.pad(tokens[:, 1:], ((0, 0), (0, 1))))
    counted = predicting(tokens, lengths) & (positions_like(tokens) >= starts[:, None] - 1)
    return Scores(*(jnp.where(counted, values, 0).sum() for values in scores))
