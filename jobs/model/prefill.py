"""Reading prompts into the caches, in one pass over the layers.

Prompts are padded to the caches' capacity, so one compiled function serves all lengths. It loops over chunks of tokens,
and stops after the longest prompt.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder
from lalamo.utils.sharding import LogicalAxis

from ..runtime.compiled import compiled
from . import forward
from .caches import Cache, Span, run_cached, zeros_for
from .forward import Block, SideInput
from .targets import Targets, top_k_targets

CHUNK = 64

type Hidden = Float[Array, "rows capacity channels"]


class PromptRows(NamedTuple):
    lengths: Int[Array, " rows"]
    # The slot that each row goes to, among those of its own device. A row whose slot does not exist is dropped.
    slots: Int[Array, " rows"]


def _chunk(array: Array, first: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, first, CHUNK, 1, allow_negative_indices=False)


@compiled(donate_argnames=("hidden", "cache"))
def prefill_layer(
    block: Block, hidden: Hidden, side_input: SideInput, rows: PromptRows, cache: Cache, shared: Cache
) -> tuple[Hidden, Cache, Cache]:
    """Gives a layer's output, its `cache` with the rows in their slots, and the rows' own cache if a layer reuses it.

    A layer that reuses another's keys and values has no `cache`, and is given the last of these as `shared`.
    """

    def run_chunk(number: Array, state: tuple[Hidden, Cache]) -> tuple[Hidden, Cache]:
        (hidden, own), first = state, number * CHUNK
        span = Span(jnp.zeros_like(rows.lengths) + first, (rows.lengths - first).clip(0, CHUNK))
        inputs, side = jax.tree.map(partial(_chunk, first=first), (hidden, side_input))
        outputs, own = run_cached(block, inputs, side, span, own)
        return jax.lax.dynamic_update_slice_in_dim(hidden, outputs, first, 1, allow_negative_indices=False), own

    sharding = block.module.sharding_config.resolve_sharding([LogicalAxis.BATCH])

    @partial(jax.shard_map, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    def fill(cache: Cache, own: Cache, slots: Array) -> Any:
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), cache, own)

    empty = jax.tree.map(lambda slots: zeros_for(rows.lengths, slots.shape[1:], slots.dtype), cache)
    chunks = -(-rows.lengths.max() // CHUNK)
    hidden, own = jax.lax.fori_loop(0, chunks, run_chunk, (hidden, shared if cache is None else empty))
    return hidden, None if cache is None else fill(cache, own, rows.slots), None if block.shared_as is None else own


@compiled(static_argnames="top_k")
def chunk_targets(embeddings: Decoder, norm: Block, hidden: Hidden, first: Int[Array, ""], *, top_k: int) -> Targets:
    """The targets of the chunk that begins at `first`, from the last layer's output."""
    normalized = norm(forward.Activations(_chunk(hidden, first), {}), None).hidden
    targets: Targets = top_k_targets.jitted(embeddings, normalized, top_k=top_k)
    return targets
