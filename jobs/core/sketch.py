"""The compiled steps that sketch each layer's Fisher matrix as H_O (x) H_I. docs/lanes.md has the formulas."""

from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder

from .forward import (
    Block,
    Carry,
    Extra,
    LayerPath,
    head_gradient,
    log_probabilities,
    map_chunks,
    positions_like,
    predicting,
)
from .model import linear_layers
from .steps import step
from .symmetric import Panels, add_products, of_unit_norm, quadratic_form, zero_panels
from .taps import Taps, tapped_backward


class Factors(NamedTuple):
    """As panels, triangles or whole matrices. No output factor stands for the identity."""

    input: Any
    output: Any = None


type Sums = dict[LayerPath, Factors]


class Pass(Enum):
    """What one reading of the data sums."""

    # Sketch B: G^T G and G G^T, for each sequence's weight gradient G.
    GRADIENTS = auto()
    # LDLQ, and the start of Sketch A: x x^T.
    INPUTS = auto()
    # Sketch A's power iteration: each token's outer product on one side, weighted by the other side's factor.
    WEIGHTED_OUTPUTS = auto()
    WEIGHTED_INPUTS = auto()


def probe(log_probs: Float[Array, " vocabulary"], key: Array, labels: str) -> Float[Array, " vocabulary"]:
    """Weights r for which the gradient of r . log p has the Fisher matrix as its second moment.

    A label drawn from p does that. So do the square roots of p under random signs, with less noise: they feel every
    token at every position, where a label rarely falls on an unlikely one.
    """
    (size,) = log_probs.shape
    if labels == "sampled":
        return jax.nn.one_hot(jax.random.categorical(key, log_probs), size)
    bits = jax.random.bits(key, (-(-size // 32), 1), jnp.uint32) >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.exp(log_probs / 2) * jnp.where(bits.reshape(-1)[:size], 1, -1)


def probe_keys(samples: Int[Array, "batch tokens"], positions: Int[Array, "batch tokens"], seed: Any) -> Array:
    """A key depends on its sample and position, and not on the batch or shard."""

    def key(sample: Array, position: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), sample), position)

    return jax.vmap(jax.vmap(key))(samples, positions)


@step(static_argnames="labels")
def fisher_step(
    ends: Decoder, carry: Carry, lengths: Int[Array, " batch"], samples: Int[Array, " batch"], seed: Any, *, labels: str
) -> Carry:
    """The gradient at the head. The loss is a sum, because a mean would weight a sequence by the size of its batch."""

    def gradient(hidden: Array, samples: Array, positions: Array, counted: Array) -> Array:
        log_probs, pull_back = jax.vjp(partial(log_probabilities, ends), hidden)
        weights = jax.vmap(jax.vmap(partial(probe, labels=labels)))(log_probs, probe_keys(samples, positions, seed))
        return jnp.where(counted[..., None], pull_back(weights)[0], 0)

    positions = positions_like(carry.hidden)
    rows = jnp.zeros_like(positions) + samples[:, None]
    return head_gradient(carry, map_chunks(gradient, carry.hidden, rows, positions, predicting(positions, lengths)))


# Without its argument the result would be on no mesh, and the step would compile twice.
@step(static_argnames="widest_output", keep_unused=True)
def empty_sums(block: Block, *, widest_output: float) -> Sums:
    def factors(matrix: Any) -> Factors:
        *experts, outputs, inputs = matrix.shape
        zeros = partial(zero_panels, tuple(experts), sharding=matrix.sharding_config)
        return Factors(zeros(inputs), zeros(outputs) if outputs <= widest_output else None)

    return {path: factors(matrix) for path, matrix in linear_layers(block.module).items()}


@step(keep_unused=True)
def empty_head_sums(ends: Decoder) -> Panels:
    return zero_panels((), ends.embedding.model_dim, ends.sharding_config)


@step(donate_argnames="sums")
def head_sketch_step(sums: Panels, hidden: Array, lengths: Int[Array, " batch"]) -> Panels:
    return _add_inputs(sums, hidden, lengths)


def _sums_inputs(factors: Factors, kind: Pass) -> bool:
    return kind == Pass.WEIGHTED_INPUTS or factors.output is None


@step(static_argnames="kind", donate_argnames="sums")
def begin_iteration(sums: Sums, *, kind: Pass) -> Sums:
    """Empties the side that a pass of Sketch A sums, and scales the other."""

    def begin(factors: Factors) -> Factors:
        empty = jax.tree.map(jnp.zeros_like, factors)
        if _sums_inputs(factors, kind):
            return Factors(empty.input, factors.output and of_unit_norm(factors.output))
        return Factors(of_unit_norm(factors.input), empty.output)

    return {path: begin(factors) for path, factors in sums.items()}


@step(static_argnames="kind", donate_argnames="sums")
def sketch_step(
    block: Block, carry: Carry, extra: Extra, gradient: Carry | None, sums: Sums, lengths: Array, *, kind: Pass
) -> tuple[Carry | None, Sums]:
    """Adds a batch to one block's sums, and passes the gradient on. Pass.INPUTS needs none."""
    earlier, taps = tapped_backward(block, carry, extra, gradient)

    def add(factors: Factors, taps: Taps) -> Factors:
        if kind == Pass.INPUTS:
            return factors._replace(input=_add_inputs(factors.input, taps.inputs, lengths))
        if kind == Pass.GRADIENTS:
            return _add_gradients(factors, taps)
        if _sums_inputs(factors, kind):
            return factors._replace(input=_add_weighted(factors.input, *taps, factors.output))
        return factors._replace(output=_add_weighted(factors.output, taps.output_gradients, taps.inputs, factors.input))

    return gradient and earlier, {path: add(factors, taps[path]) for path, factors in sums.items()}


def _add_inputs(sums: Panels, inputs: Array, lengths: Array) -> Panels:
    counted = jnp.arange(inputs.shape[-2]) < lengths[:, None] - 1
    return add_products(sums, jnp.where(counted[..., None], inputs, 0), inputs)


def _add_weighted(sums: Panels, vectors: Array, others: Array, metric: Panels | None) -> Panels:
    weights = jnp.square(others.astype(jnp.float32)).sum(-1) if metric is None else quadratic_form(metric, others)
    return add_products(sums, (vectors * weights[..., None]).astype(vectors.dtype), vectors)


def _add_gradients(sums: Factors, taps: Taps) -> Factors:
    inputs, gradients = taps
    (tokens, n), m = inputs.shape[-2:], gradients.shape[-1]
    # With G = g^T x, G^T G = x^T (g g^T) x, which is cheaper than forming G unless the sequence is long.
    by_gram = tokens * (tokens * (m + n) + n * n / 2)
    by_gradient = m * n * (tokens + n / 2)
    if sums.output is not None:
        by_gram += tokens * (tokens * (m + n) + m * m / 2)
        by_gradient += m * n * m / 2
    if by_gram < by_gradient:
        return Factors(
            add_products(sums.input, inputs, gradients @ gradients.mT @ inputs),
            sums.output and add_products(sums.output, gradients, inputs @ inputs.mT @ gradients),
        )
    each = gradients.mT @ inputs
    return Factors(add_products(sums.input, each, each), sums.output and add_products(sums.output, each.mT, each.mT))
