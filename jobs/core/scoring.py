"""Comparing a model with its original over the full vocabulary."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder

from .forward import Network, log_probabilities, map_chunks, pick, positions_like, predicting
from .mesh import put_batch
from .sequences import Sequences
from .steps import step


class Scores(NamedTuple):
    kl: Float[Array, "..."]
    loss: Float[Array, "..."]
    original_loss: Float[Array, "..."]
    agreement: Float[Array, "..."]


def compare(
    original: Network, candidate: Network, batch: Sequences, rows: int, width: int
) -> tuple[Scores, list[Array]]:
    """With the summed drift of the embedding and of each block's result, if the two models have the same layers."""
    arrays = batch.tokens[:, :width], batch.lengths, batch.starts
    tokens, *bounds = (put_batch(original.sharding, array, rows) for array in arrays)
    networks, drifts = (original, candidate), []
    if len({(len(each.blocks), each.ends.embedding.model_dim) for each in networks}) > 1:
        hidden = [network.hidden_states(tokens) for network in networks]
    else:
        for given in zip(original.walk(tokens), candidate.walk(tokens), strict=True):
            hidden = [carry.hidden for carry, _ in given]
            drifts.append(drift_step(*hidden, *bounds))
    return score_step(original.ends, candidate.ends, *hidden, tokens, *bounds), drifts


def _counted(tokens: Array, lengths: Array, starts: Array) -> Array:
    return predicting(tokens, lengths) & (positions_like(tokens) >= starts[:, None] - 1)


@step()
def drift_step(original: Array, candidate: Array, lengths: Array, starts: Array) -> Float[Array, ""]:
    """The distance between the hidden states, as a share of the original's length."""
    original, candidate = original.astype(jnp.float32), candidate.astype(jnp.float32)
    shares = jnp.linalg.norm(candidate - original, axis=-1) / jnp.maximum(jnp.linalg.norm(original, axis=-1), 1e-20)
    return jnp.where(_counted(original, lengths, starts), shares, 0).sum()


@step()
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
    return Scores(*(jnp.where(_counted(tokens, lengths, starts), values, 0).sum() for values in scores))
