"""The compiled functions of QAD training.

Each block is updated as soon as its gradient is complete, so the gradient of the whole model is never in memory.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder

from ..joined import JoinedFormat, MatrixFormat
from ..model import forward
from ..model.forward import Activations, Block, BlockInput
from ..model.generation import Targets
from ..model.layers import LayerPath
from ..quant.packing import Packed, pack, unpack
from ..quant.parts import join_packed, split_packed
from ..quant.rotation import Signs
from ..runtime.compiled import compiled
from .loss import top_k_kl
from .master_weights import (
    Frozen,
    FrozenJoined,
    FrozenNorm,
    MasterMatrix,
    Rates,
    apply_update,
    effective_weights,
    initial_master,
    round_master,
)

_ADAM: Any = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-12)

# These dicts are keyed by the path of an array from its block's module.
type Arrays = dict[LayerPath, Array]
# A `MasterMatrix` for each matrix or a list of them for its parts, and an array for each norm.
type MasterWeights = dict[LayerPath, Any]
type FrozenParts = dict[LayerPath, Frozen]


class BlockState(NamedTuple):
    """A block's master weights and Adam's moments. The field names are keys in stored checkpoints."""

    masters: MasterWeights
    moments: optax.OptState


class PlacedMatrix(eqx.Module):
    """A quantized matrix on the devices, with the seed for its master weights."""

    packed: Packed
    signs: Signs
    seed: Array
    format: MatrixFormat = eqx.field(static=True)


class Batch(NamedTuple):
    tokens: Int[Array, "batch tokens"]
    lengths: Int[Array, " batch"]
    targets: Targets


@dataclass(frozen=True)
class Schedule:
    steps: int
    peak: Rates

    def rates(self, done: int) -> Rates:
        """The rates after `done` updates: a linear warm-up over the first tenth, then a linear decay towards zero."""
        warmup = max(1, self.steps // 10)
        factor = min((done + 1) / warmup, (self.steps - done) / (self.steps - warmup + 1))
        return Rates(*(factor * rate for rate in self.peak))


def with_arrays(block: Block, arrays: Arrays) -> Block:
    """The block with these arrays put in at their paths, including where it has None."""

    def replaced(keys: tuple[object, ...], leaf: object) -> object:
        return arrays.get(tuple(map(str, keys[1:])), leaf)

    return cast(Block, jax.tree.map_with_path(replaced, block, is_leaf=lambda leaf: leaf is None))


def _initial_matrix(start: PlacedMatrix, rates: Rates) -> tuple[Any, Frozen]:
    if not isinstance(format := start.format, JoinedFormat):
        return initial_master(unpack(start.packed, format), start.signs, start.seed, format=format, rates=rates)
    each = [
        initial_master(
            unpack(packed, grid), start.signs, jnp.append(start.seed, np.uint32(part.start)), format=grid, rates=rates
        )
        for packed, (part, grid) in zip(split_packed(start.packed, format), format.parts, strict=True)
    ]
    return [master for master, _ in each], FrozenJoined([frozen for _, frozen in each], format)


@compiled(static_argnames="rates", keep_unused=True)
def initial_state(
    starts: dict[LayerPath, PlacedMatrix | FrozenNorm], *, rates: Rates
) -> tuple[BlockState, FrozenParts]:
    """A block's state before any update, and the parts of it that training does not change."""
    masters: MasterWeights = {}
    parts: FrozenParts = {}
    for path, start in starts.items():
        if isinstance(start, FrozenNorm):
            masters[path], parts[path] = jnp.zeros_like(start.scales), start
        else:
            masters[path], parts[path] = _initial_matrix(start, rates)
    return BlockState(masters, _ADAM.init(eqx.filter(masters, eqx.is_inexact_array))), parts


@compiled()
def block_weights(master_weights: MasterWeights, parts: FrozenParts) -> Arrays:
    """The arrays that the block computes with: dense matrices in the activations' dtype, and norm scales."""

    def typed(array: Array, frozen: Frozen) -> Array:
        return array if isinstance(frozen, FrozenNorm) else array.astype(forward.activation_dtype())

    return {path: typed(effective_weights(master_weights[path], frozen), frozen) for path, frozen in parts.items()}


@compiled()
def block_snapshot(master_weights: MasterWeights, parts: FrozenParts) -> dict[LayerPath, Any]:
    """The block's matrices and norm scales as they would be saved."""

    def stored(master: Any, frozen: Frozen) -> Any:
        if isinstance(frozen, FrozenNorm):
            return effective_weights(master, frozen)
        if isinstance(frozen, FrozenJoined):
            return join_packed(list(map(stored, master, frozen.parts)), frozen.format)
        return pack(round_master(master, frozen), frozen.format)

    return {path: stored(master_weights[path], frozen) for path, frozen in parts.items()}


def _summed_kl(embeddings: Decoder, hidden: Array, targets: Targets, counted: Array) -> tuple[Array, Array]:
    """The KL summed over the counted positions, and the KL at each position."""
    divergences = jnp.where(counted, top_k_kl(forward.log_probabilities(embeddings, hidden), targets), 0)
    return divergences.sum(), divergences


@compiled()
def validation_loss(embeddings: Decoder, hidden: Array, batch: Batch) -> Float[Array, " batch"]:
    """Each row's summed KL."""
    counted = forward.has_next_token(batch.tokens, batch.lengths)
    return forward.map_chunks(lambda *chunk: _summed_kl(embeddings, *chunk)[1], hidden, batch.targets, counted).sum(1)


@compiled()
def loss_and_gradient(
    embeddings: Decoder, final: Activations, batch: Batch, positions: float
) -> tuple[Float[Array, ""], Activations]:
    """This microbatch's share of the mean KL, and its gradient. `positions` counts those of the whole batch."""
    counted = forward.has_next_token(batch.tokens, batch.lengths)
    chunk_gradient = jax.grad(partial(_summed_kl, embeddings), has_aux=True)
    gradient, divergences = forward.map_chunks(chunk_gradient, final.hidden, batch.targets, counted)
    return divergences.sum() / positions, forward.head_gradient(final, (gradient / positions).astype(gradient.dtype))


@compiled(keep_unused=True)
def empty_gradients(arrays: Arrays) -> Arrays:
    return {path: jnp.zeros_like(array, jnp.float32) for path, array in arrays.items()}


@compiled(donate_argnames="totals")
def add_gradients(
    block: Block, arrays: Arrays, inputs: BlockInput, gradient: Activations, totals: Arrays
) -> tuple[Activations, Arrays]:
    """Backpropagates a microbatch. Returns its input's gradient, and `totals` plus the gradients of `arrays`."""
    activations, side_input = inputs
    _, pull_back = jax.vjp(lambda x, arrays: with_arrays(block, arrays)(x, side_input), activations, arrays)
    input_gradient, array_gradients = pull_back(gradient)
    return input_gradient, jax.tree.map(jnp.add, totals, array_gradients)


@compiled(donate_argnames="state")
def update_block(state: BlockState, parts: FrozenParts, totals: Arrays, rates: Rates) -> tuple[BlockState, Array]:
    """One Adam update from the summed gradients. Returns the new state, and whether the gradients were finite."""
    trained, rest = eqx.partition(state.masters, eqx.is_inexact_array)

    def arrays(trained: MasterWeights) -> Arrays:
        master_weights = eqx.combine(trained, rest)
        return {path: effective_weights(master_weights[path], frozen) for path, frozen in parts.items()}

    (gradients,) = jax.vjp(arrays, trained)[1](totals)
    directions, moments = _ADAM.update(gradients, state.moments)
    updated = {path: apply_update(state.masters[path], directions[path], parts[path], rates) for path in parts}
    # Checking the gains is enough: a gain's gradient sums over its group's weights, so any NaN shows in it.
    leaves = jax.tree.leaves(gradients, is_leaf=lambda node: isinstance(node, MasterMatrix))
    checked = [each.log_gains if isinstance(each, MasterMatrix) else each for each in leaves]
    return BlockState(updated, moments), jnp.array([jnp.isfinite(each).all() for each in checked], bool).all()
