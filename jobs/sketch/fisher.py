"""The compiled functions that estimate each matrix's Fisher matrix as a Kronecker product, H_O (x) H_I.

H_I is the input factor and H_O the output factor. docs/lanes.md has the formulas.
"""

from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from lalamo.modules import Decoder

from ..model import forward
from ..model.forward import Activations, Block, BlockInput
from ..model.layers import AnyMatrix, LayerPath, linear_layers
from ..model.taps import RoutedTaps, Taps, tapped_backward
from ..model.tiles import NO_EXPERT, add_by_expert, map_by_expert, mix_in_sequences
from ..runtime.compiled import compiled
from .balancing import Total, balanced, expert_total, sequence_total
from .blocks import OutputLimits
from .symmetric import Panels, add_products, quadratic_form, with_unit_norm, zero_panels


class Factors[Side](NamedTuple):
    """H_I and H_O, as panels, triangles or whole matrices. An output factor of None stands for the identity.

    The field names are keys in stored checkpoints.
    """

    input: Side
    output: Side | None = None


# The running sums for the matrices of one block.
type Sums = dict[LayerPath, Factors[Panels]]


class Pass(Enum):
    """What one pass over the data adds to the factors."""

    # The balanced sketch: x x^T and g g^T, for each token's input x and gradient g, as `balancing.py` scales them.
    BALANCED = auto()
    # Sketch B: G^T G and G G^T, for each sequence's weight gradient G.
    GRADIENTS = auto()
    # LDLQ, and the start of Sketch A: x x^T.
    INPUTS = auto()
    # Sketch A's power iteration: each token's outer product on one side, weighted by the other side's factor.
    WEIGHTED_OUTPUTS = auto()
    WEIGHTED_INPUTS = auto()


def probe(log_probs: Float[Array, " vocabulary"], key: Array, labels: str) -> Float[Array, " vocabulary"]:
    """Random weights r such that the gradient of r . log p has the Fisher matrix as its second moment.

    A one-hot label sampled from p has that property. So do the square roots of p with random signs, and they are less
    noisy: every token contributes at every position, whereas a sampled label rarely falls on an unlikely token.
    """
    (size,) = log_probs.shape
    if labels == "sampled":
        return jax.nn.one_hot(jax.random.categorical(key, log_probs), size)
    bits = jax.random.bits(key, (-(-size // 32), 1), jnp.uint32) >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.exp(log_probs / 2) * jnp.where(bits.reshape(-1)[:size], 1, -1)


def probe_keys(samples: Int[Array, "batch tokens"], positions: Int[Array, "batch tokens"], seed: int) -> Array:
    """A random key for each token. It depends only on the sample and position, and not on the batch or shard."""

    def key(sample: Array, position: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), sample), position)

    return jax.vmap(jax.vmap(key))(samples, positions)


@compiled(static_argnames="labels")
def fisher_gradient(
    embeddings: Decoder, final: Activations, lengths: Array, samples: Array, seed: int, *, labels: str
) -> Activations:
    """The gradient of the probe loss at the final hidden state, from which the backward pass starts.

    The loss is a sum, because a mean would weight each sequence by the size of its batch.
    """

    def gradient(hidden: Array, samples: Array, positions: Array, counted: Array) -> Array:
        log_probs, pull_back = jax.vjp(partial(forward.log_probabilities, embeddings), hidden)
        weights = jax.vmap(jax.vmap(partial(probe, labels=labels)))(log_probs, probe_keys(samples, positions, seed))
        return jnp.where(counted[..., None], pull_back(weights)[0], 0)

    positions = forward.positions_like(final.hidden)
    rows = jnp.zeros_like(positions) + samples[:, None]
    counted = forward.has_next_token(positions, lengths)
    return forward.head_gradient(final, forward.map_chunks(gradient, final.hidden, rows, positions, counted))


# `keep_unused` keeps the block as an argument, which puts the result on the block's mesh. Otherwise `sketch_block`
# would see two shardings, and compile twice.
@compiled(static_argnames="limits", keep_unused=True)
def empty_sums(block: Block, *, limits: OutputLimits) -> Sums:
    """Zeros for the factors of a block's matrices."""

    def factors(matrix: AnyMatrix) -> Factors[Panels]:
        *experts, outputs, inputs = matrix.shape
        zeros = partial(zero_panels, sharding=matrix.sharding_config, split_experts=bool(experts))
        shape = limits.factor_shape(outputs)
        return Factors(zeros(tuple(experts), inputs), zeros((*experts, *shape[:-1]), shape[-1]) if shape else None)

    return {path: factors(matrix) for path, matrix in linear_layers(block.module).items()}


@compiled(keep_unused=True)
def empty_head_sums(embeddings: Decoder) -> Panels:
    return zero_panels((), embeddings.embedding.model_dim, embeddings.sharding_config)


@compiled(donate_argnames="sums")
def add_head_inputs(sums: Panels, hidden: Array, lengths: Int[Array, " batch"]) -> Panels:
    return add_products(sums, jnp.where(forward.has_next_token(hidden, lengths)[..., None], hidden, 0), hidden)


@compiled(static_argnames="kind", donate_argnames="sums")
def begin_iteration(sums: Sums, *, kind: Pass) -> Sums:
    """Starts a pass of Sketch A: zeroes the factor that the pass sums, and normalizes the other one."""

    def begin(factors: Factors[Panels]) -> Factors[Panels]:
        empty = jax.tree.map(jnp.zeros_like, factors)
        if kind == Pass.WEIGHTED_INPUTS or factors.output is None:
            return Factors(empty.input, factors.output and with_unit_norm(factors.output, factors.input[0].ndim - 2))
        return Factors(with_unit_norm(factors.input, factors.input[0].ndim - 2), empty.output)

    return {path: begin(factors) for path, factors in sums.items()}


@compiled(static_argnames="kind", donate_argnames="sums")
def sketch_block(
    block: Block, inputs: BlockInput, gradient: Activations | None, sums: Sums, lengths: Array, *, kind: Pass
) -> tuple[Activations | None, Sums]:
    """Adds a batch to one block's sums, and returns the gradient of its input. Pass.INPUTS needs no gradient."""
    input_gradient, taps = tapped_backward(block, inputs, gradient)

    def add(factors: Factors[Panels], taps: Taps | RoutedTaps) -> Factors[Panels]:
        counted = forward.has_next_token(taps.inputs, lengths)[..., None]
        if isinstance(taps, RoutedTaps):
            # Padding would add nothing, but it all goes to the same experts, and would fill their tiles.
            taps = taps._replace(experts=jnp.where(counted, taps.experts, NO_EXPERT))
        x, g = taps.inputs, taps.output_gradients
        if kind == Pass.INPUTS:
            left = x if isinstance(taps, RoutedTaps) else jnp.where(counted, x, 0)
            return factors._replace(input=_add_products(factors.input, taps, left, x))
        if kind == Pass.BALANCED:
            return _add_balanced(factors, taps, counted[..., 0])
        if kind == Pass.GRADIENTS:
            return (
                _add_routed_gradients(factors, taps) if isinstance(taps, RoutedTaps) else _add_gradients(factors, taps)
            )
        if kind == Pass.WEIGHTED_INPUTS or factors.output is None:
            return factors._replace(input=_add_weighted(factors.input, taps, x, g, factors.output))
        return factors._replace(output=_add_weighted(factors.output, taps, g, x, factors.input))

    return gradient and input_gradient, {path: add(factors, taps[path]) for path, factors in sums.items()}


def _add_products(sums: Panels, taps: Taps | RoutedTaps, left: Array, right: Array) -> Panels:
    """`add_products` for vectors in the order of `taps`. In a mixture, each goes to its own expert's sums."""
    if isinstance(taps, RoutedTaps):
        return add_by_expert(add_products, sums, taps.experts, left, right)
    return add_products(sums, left, right)


def _add_balanced(sums: Factors[Panels], taps: Taps | RoutedTaps, counted: Array) -> Factors[Panels]:
    total: Total = sequence_total
    if isinstance(taps, RoutedTaps):
        counted, total = taps.experts != NO_EXPERT, partial(expert_total, taps.experts, len(sums.input[0]))
    inputs, gradients = balanced(taps.inputs, taps.output_gradients, counted, total)
    return Factors(
        _add_products(sums.input, taps, inputs, inputs),
        sums.output and _add_products(sums.output, taps, gradients, gradients),
    )


def _add_weighted(
    sums: Panels, taps: Taps | RoutedTaps, vectors: Array, others: Array, metric: Panels | None
) -> Panels:
    """Adds each token's v v^T, weighted by the squared norm of its `others` vector under `metric`."""
    if metric is None:
        weights = jnp.square(others.astype(jnp.float32)).sum(-1)
    elif isinstance(taps, RoutedTaps):
        weights = map_by_expert(quadratic_form, metric, taps.experts, others)
    else:
        weights = quadratic_form(metric, others)
    return _add_products(sums, taps, (vectors * weights[..., None]).astype(vectors.dtype), vectors)


def _add_routed_gradients(sums: Factors[Panels], taps: RoutedTaps) -> Factors[Panels]:
    """`_add_gradients` for experts. Each gets few of a sequence's tokens, so this always goes through Gram matrices."""
    inputs, gradients, experts = taps
    mix = partial(mix_in_sequences, experts, len(sums.input[0]))
    return Factors(
        _add_products(sums.input, taps, inputs, mix(gradients, inputs)),
        sums.output and _add_products(sums.output, taps, gradients, mix(inputs, gradients)),
    )


def _add_gradients(sums: Factors[Panels], taps: Taps) -> Factors[Panels]:
    """Adds G^T G to the input factor and G G^T to the output factor, for each sequence's weight gradient G."""
    inputs, gradients = taps
    (tokens, n), m = inputs.shape[-2:], gradients.shape[-1]
    # Count the multiplications of two equal ways. With G = g^T x, G^T G = x^T (g g^T) x, and going through that Gram
    # matrix is cheaper than forming G unless the sequence is long.
    by_gram = tokens * (tokens * (m + n) + n * n / 2)
    by_gradient = m * n * (tokens + n / 2)
    if sums.output is not None:
        block_size = sums.output[-1].shape[-1]
        by_gram += tokens * (tokens * (m + n) + m * block_size / 2)
        by_gradient += m * n * block_size / 2
    if by_gram < by_gradient:
        return Factors(
            add_products(sums.input, inputs, gradients @ gradients.mT @ inputs),
            sums.output and add_products(sums.output, gradients, inputs @ inputs.mT @ gradients),
        )
    weight_gradients = gradients.mT @ inputs
    output = sums.output and add_products(sums.output, weight_gradients.mT, weight_gradients.mT)
    return Factors(add_products(sums.input, weight_gradients, weight_gradients), output)
