"""A teacher's targets: its k likeliest next tokens at each position."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder
from lalamo.modules.utils import call_vmapped_twice
from lalamo.utils.sharding import LogicalAxis

from ..runtime.compiled import compiled
from ..runtime.mesh import batch_rows, put_batch, to_host
from . import forward
from .forward import Network
from .sequences import Sequences

# `largest` splits its values into blocks of this many.
_BLOCK = 16


class Targets(NamedTuple):
    """The teacher's k likeliest next tokens at each position.

    The log-probabilities are under the full softmax, and `tail_mass` is the probability of all other tokens together.
    The field names are the keys in a stored data set.
    """

    top_ids: Int[Array | np.ndarray, "batch tokens k"]
    top_log_probs: Float[Array | np.ndarray, "batch tokens k"]
    tail_mass: Float[Array | np.ndarray, "batch tokens"]


def largest(values: Float[Array, "*batch size"], k: int) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """The k largest values, in descending order, and their indices. Equal values may come in any order.

    On a GPU `lax.top_k` sorts all the values. But the k largest lie in the k blocks that have the largest maxima, so
    it is enough to find those blocks, in the same way, and to sort what is in them.
    """
    *batch, size = values.shape
    if size <= 2 * k * _BLOCK:
        top, indices = jax.lax.top_k(values, k)
        return top, indices
    padded = jnp.pad(values, [(0, 0)] * len(batch) + [(0, -size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(*batch, -1, _BLOCK)
    _, chosen = largest(blocks.max(-1), k)
    candidates = jnp.take_along_axis(blocks, chosen[..., None], axis=-2, mode="promise_in_bounds")
    top, places = jax.lax.top_k(candidates.reshape(*batch, -1), k)
    return top, jnp.take_along_axis(chosen, places // _BLOCK, -1, mode="promise_in_bounds") * _BLOCK + places % _BLOCK


def targets_of(embeddings: Decoder, hidden: Float[Array, "batch tokens channels"], top_k: int) -> Targets:
    """Works from the logits, so that the log-probabilities of the whole vocabulary are never written to memory."""
    sharding = embeddings.sharding_config
    logits = call_vmapped_twice(
        embeddings.embedding.readout,
        hidden,
        forward_pass_config=forward.forward_config().embedding_forward_pass_config,
        keychain=forward.keychain(sharding),
        added_sharding_axes=(sharding.resolve_axis(LogicalAxis.BATCH), None),
    ).astype(jnp.float32)
    top_logits, top_ids = largest(logits, min(top_k, logits.shape[-1]))
    highest = top_logits[..., :1]
    top_log_probs = top_logits - highest - jnp.log(jnp.exp(logits - highest).sum(-1, keepdims=True))
    return Targets(top_ids, top_log_probs, jnp.maximum(1 - jnp.exp(top_log_probs).sum(-1), 0))


@compiled(static_argnames="top_k")
def top_k_targets(embeddings: Decoder, hidden: Float[Array, "batch tokens channels"], *, top_k: int) -> Targets:
    return forward.map_chunks(lambda hidden: targets_of(embeddings, hidden, top_k), hidden)


def teacher_targets(network: Network, batch: Sequences, batch_size: int, top_k: int) -> Targets:
    """The targets for rows that are already complete, from one forward pass."""
    tokens = put_batch(network.sharding, batch.tokens, batch_rows(network.sharding, batch_size))
    targets = top_k_targets(network.embeddings, network.hidden_states(tokens), top_k=top_k)
    return Targets(*(array[: len(batch)] for array in to_host(targets)))
