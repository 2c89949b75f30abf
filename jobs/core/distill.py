"""The compiled steps of QAD. A block's gradient is used as soon as it is whole, so the model's never exists."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int
from lalamo.modules import Decoder

from .forward import (
    Block,
    Carry,
    Extra,
    LayerPath,
    activation_dtype,
    head_gradient,
    log_probabilities,
    map_chunks,
    predicting,
)
from .loss import top_k_kl
from .masters import Frozen, FrozenNorm, Rates, dense, descend, round_master
from .steps import step
from .teacher import Targets

_ADAM: Any = optax.scale_by_adam(b1=0.9, b2=0.99, eps=1e-12)

# By the path of an array from its block's module.
type Arrays = dict[LayerPath, Array]
type Fixed = dict[LayerPath, Frozen | FrozenNorm]


class BlockState(NamedTuple):
    masters: dict[LayerPath, Any]
    moments: Any


class Batch(NamedTuple):
    tokens: Int[Array, "batch tokens"]
    lengths: Int[Array, " batch"]
    targets: Targets


@dataclass(frozen=True)
class Schedule:
    steps: int
    peak: Rates

    def rates(self, done: int) -> Rates:
        """A linear warm-up over the first tenth, then a linear decay towards zero."""
        warmup = max(1, self.steps // 10)
        factor = min((done + 1) / warmup, (self.steps - done) / (self.steps - warmup + 1))
        return Rates(*(factor * rate for rate in self.peak))


def with_arrays(block: Block, arrays: Arrays) -> Block:
    def chosen(keys: Any, leaf: Any) -> Any:
        return arrays.get(tuple(map(str, keys[1:])), leaf)

    return jax.tree.map_with_path(chosen, block, is_leaf=lambda leaf: leaf is None)


@step(donate_argnames="masters")
def initial_state(masters: dict[LayerPath, Any]) -> BlockState:
    return BlockState(masters, _ADAM.init(eqx.filter(masters, eqx.is_inexact_array)))


@step()
def dense_step(masters: dict[LayerPath, Any], fixed: Fixed) -> Arrays:
    def typed(array: Array, frozen: Any) -> Array:
        return array.astype(activation_dtype()) if isinstance(frozen, Frozen) else array

    return {path: typed(dense(masters[path], frozen), frozen) for path, frozen in fixed.items()}


@step()
def stored_step(masters: dict[LayerPath, Any], fixed: Fixed) -> dict[LayerPath, Any]:
    def stored(master: Any, frozen: Frozen | FrozenNorm) -> Any:
        return dense(master, frozen) if isinstance(frozen, FrozenNorm) else round_master(master, frozen).stored()

    return {path: stored(masters[path], frozen) for path, frozen in fixed.items()}


def _summed_kl(ends: Decoder, hidden: Array, targets: Targets, counted: Array) -> tuple[Array, Array]:
    divergences = jnp.where(counted, top_k_kl(log_probabilities(ends, hidden), targets), 0)
    return divergences.sum(), divergences


@step()
def validation_step(ends: Decoder, hidden: Array, batch: Batch) -> Float[Array, ""]:
    counted = predicting(batch.tokens, batch.lengths)
    return map_chunks(lambda *chunk: _summed_kl(ends, *chunk)[1], hidden, batch.targets, counted).sum()


@step()
def loss_step(ends: Decoder, carry: Carry, batch: Batch, positions: Any) -> tuple[Float[Array, ""], Carry]:
    """This microbatch's part of the mean KL over the `positions` of the whole batch, and its gradient."""
    counted = predicting(batch.tokens, batch.lengths)
    of_chunk = jax.grad(partial(_summed_kl, ends), has_aux=True)
    gradient, divergences = map_chunks(of_chunk, carry.hidden, batch.targets, counted)
    return divergences.sum() / positions, head_gradient(carry, (gradient / positions).astype(gradient.dtype))


@step(keep_unused=True)
def empty_gradients(arrays: Arrays) -> Arrays:
    return {path: jnp.zeros_like(array, jnp.float32) for path, array in arrays.items()}


@step(donate_argnames="totals")
def gradient_step(
    block: Block, arrays: Arrays, carry: Carry, extra: Extra, gradient: Carry, totals: Arrays
) -> tuple[Carry, Arrays]:
    """Adds a microbatch to the gradients of a block's `arrays`, and passes the gradient on."""
    _, pull_back = jax.vjp(lambda carry, arrays: with_arrays(block, arrays)(carry, extra), carry, arrays)
    earlier, own = pull_back(gradient)
    return earlier, jax.tree.map(jnp.add, totals, own)


@step(donate_argnames="state")
def update_step(state: BlockState, fixed: Fixed, totals: Arrays, rates: Rates) -> tuple[BlockState, Bool[Array, ""]]:
    """The new state, and whether the gradients were finite."""
    trained, rest = eqx.partition(state.masters, eqx.is_inexact_array)

    def arrays(trained: dict[LayerPath, Any]) -> Arrays:
        masters = eqx.combine(trained, rest)
        return {path: dense(masters[path], frozen) for path, frozen in fixed.items()}

    (gradients,) = jax.vjp(arrays, trained)[1](totals)
    directions, moments = _ADAM.update(gradients, state.moments)
    masters = {path: descend(state.masters[path], directions[path], frozen, rates) for path, frozen in fixed.items()}
    # A gain's gradient sums over its group's weights, so it is not finite if any of theirs is not.
    checked = [getattr(gradient, "log_gains", gradient) for gradient in gradients.values()]
    return BlockState(masters, moments), jnp.array([jnp.isfinite(each).all() for each in checked], bool).all()
