"""The sketches, against gradients from lalamo's own forward pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from balanced_sketch import balanced_factors
from stock import assert_close, log_probs_of

from launcher_jobs.model.forward import positions_like
from launcher_jobs.model.layers import linear_layers, with_layers
from launcher_jobs.model.sequences import Sequences
from launcher_jobs.model.taps import tapped_backward
from launcher_jobs.runtime.mesh import on_host, to_host
from launcher_jobs.sketch.calibrator import Calibrator
from launcher_jobs.sketch.fisher import fisher_gradient, probe, probe_keys
from launcher_jobs.sketch.recipe import Recipe


def lower(matrix):
    return matrix[np.tril_indices(len(matrix))]


def sketch_of(network, tokens, lengths, kind, passes=3, widest=None, **more):
    recipe = Recipe.of({"sketch": kind, "passes": passes, "widest_output": widest, "seed": 7} | more)
    calibrator = Calibrator(network, range(2), recipe)
    for each in recipe.passes:
        calibrator.begin(each)
        calibrator.add(each, Sequences(tokens, np.int32(lengths), None, None), range(4, 4 + len(tokens)), 4)
    return {path: factors for part in calibrator.finish(1) for path, factors in to_host(part).items()}


def random_tokens(width):
    return np.random.default_rng(0).integers(2, 384, (4, width), np.int32)


# Short sequences go through Gram products, and long ones through the gradient itself.
@pytest.mark.parametrize("width", [8, 300])
def test_sketch_b_is_made_of_each_sequences_own_gradient(model, network, width):
    tokens, lengths = random_tokens(width), [width, 5]
    sketch = sketch_of(network, tokens[:2], lengths, "b")

    @jax.jit
    @jax.grad
    def gradient(layers, row, sample):
        log_probs = log_probs_of(with_layers(model.decoder, layers), row)
        keys = probe_keys(jnp.full(row.shape, sample), positions_like(row), 7)
        weights = jax.vmap(jax.vmap(partial(probe, labels="signs")))(jax.lax.stop_gradient(log_probs), keys)
        return (weights * log_probs)[:, :-1].sum()

    # Each sequence alone and without its padding, through lalamo's own forward pass.
    with on_host():
        layers = {path: matrix.astype(jnp.float32) for path, matrix in linear_layers(model.decoder).items()}
        gradients = [gradient(layers, tokens[row : row + 1, : lengths[row]], 4 + row) for row in (0, 1)]
    assert len(layers) == 8
    for path in layers:
        each = [np.asarray(found[path].weights) for found in gradients]
        assert_close(sketch[path].input, lower(sum(matrix.T @ matrix for matrix in each)))
        assert_close(sketch[path].output, lower(sum(matrix @ matrix.T for matrix in each)))


def second_layers_taps(network, tokens, lengths):
    """Each matrix's inputs and output gradients, and the network's last activations."""
    *trail, (activations, _) = network.block_inputs(jnp.asarray(tokens))
    gradient = fisher_gradient(
        network.embeddings, activations, lengths, np.arange(4, 8, dtype=np.int32), 7, labels="signs"
    )
    for index in (2, 1):
        gradient, taps = jax.jit(tapped_backward)(network.blocks[index], trail[index], gradient)
    return taps, activations


def test_the_balanced_sketch_sums_over_sequences_and_has_the_fisher_matrixs_trace(network):
    tokens, lengths = random_tokens(64), np.int32([64, 40, 1, 2])
    sketch, (taps, _) = sketch_of(network, tokens, lengths, "balanced"), second_layers_taps(network, tokens, lengths)
    assert len(taps) == 4
    for path, sides in taps.items():
        rows = [[np.asarray(side)[row, : length - 1] for side in sides] for row, length in enumerate(lengths)]
        inputs, outputs = map(sum, zip(*(balanced_factors(x, g) for x, g in rows), strict=True))
        assert_close(tuple(sketch[*network.block_path(1), *path]), (lower(inputs), lower(outputs)))
        fisher_trace = sum(((x**2).sum(1) * (g**2).sum(1)).sum() for x, g in rows)
        assert inputs.trace() == pytest.approx(fisher_trace, rel=0.2)


def test_sketch_a_is_the_power_iteration_that_starts_from_ldlq(network):
    tokens, lengths = random_tokens(8), np.int32([8, 5, 8, 2])
    taps, activations = second_layers_taps(network, tokens, lengths)
    counted = np.arange(8) < lengths[:, None] - 1
    ldlq, a, narrow = (sketch_of(network, tokens, lengths, *how) for how in (["ldlq"], ["a"], ["a", 3, 64]))
    for path, sides in taps.items():
        path, (x, g) = (*network.block_path(1), *path), (np.asarray(side, np.float64)[counted] for side in sides)

        def step(vectors, others, metric):
            return (
                np.einsum("ti,ij,tj,ta,tb->ab", others, metric, others, vectors, vectors, optimize=True)
                / (metric**2).sum()
            )

        outputs = step(g, x, x.T @ x)
        inputs = step(x, g, outputs)
        assert_close(ldlq[path], (type(a[path]))(lower(x.T @ x)))
        assert_close(tuple(a[path]), (lower(inputs * outputs.trace()), lower(outputs * inputs.trace())))
        if g.shape[1] > 64:
            assert_close(tuple(narrow[path]), (lower(x.T * (g**2).sum(1) @ x), None))
    hidden = np.asarray(activations.hidden)[counted]
    assert_close(a[".embedding", ".embedding"].input, lower(hidden.T @ hidden))


@pytest.mark.parametrize("labels", ["signs", "sampled"])
def test_the_probes_second_moment_is_the_fisher_matrix(labels):
    p = np.float32([0.6, 0.25, 0.1, 0.04, 0.01])
    grid = jnp.zeros((200, 200), jnp.int32)
    keys = probe_keys(grid + jnp.arange(200)[:, None], grid + jnp.arange(200), 0).reshape(-1)
    weights = np.asarray(jax.vmap(lambda key: probe(jnp.log(p), key, labels))(keys), np.float64)
    gradients = weights - p * weights.sum(1, keepdims=True)
    np.testing.assert_allclose(gradients.T @ gradients / len(keys), np.diag(p) - np.outer(p, p), atol=0.005)
