import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lalamo.compressed.hybrid import HybridSpec
from lalamo.compressed.int import IntSpec
from lalamo.compressed.utils.block_ldl import block_ldl
from lalamo.compressed.utils.yaqa import yaqa_round_blockwise
from lalamo.preconditioner import Preconditioner

from launcher.lane import LaneError
from launcher_jobs.core.grid import Grid, round_groups, round_to_nearest
from launcher_jobs.core.mesh import on_host
from launcher_jobs.core.model import dense_weights
from launcher_jobs.core.packing import from_lalamo, to_lalamo
from launcher_jobs.core.quantizer import check_shape, quantize_layer
from launcher_jobs.core.rounding import feedback_matrix, round_with_feedback
from launcher_jobs.core.sketch import Factors

EXACT = Grid(scale_dtype="float32")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def factor(size, seed=1):
    samples = normal(2 * size, size, seed=seed) @ (normal(size, size, seed=seed + 1) * np.geomspace(1, 0.1, size)).T
    matrix = samples.T @ samples
    return (matrix / np.diag(matrix).mean() + 0.01 * np.eye(size)).astype(np.float32)


def objective(weights, rounded, factors):
    error = weights - np.asarray(rounded).reshape(weights.shape)
    return np.sum(factors.output @ error @ factors.input * error)


def feedback(factors):
    return feedback_matrix(factors.input, 0.0, block_size=32)[0], feedback_matrix(factors.output, 0.0, block_size=1)[0]


def quantize(weights, factors=None, grid=EXACT, hadamard=False, damping=0.01, candidates=0):
    return quantize_layer(
        "the layer", weights, factors, grid, hadamard=hadamard, damping=damping, candidates=candidates
    )


def decompressed(result):
    return dense_weights(to_lalamo(result.quantized, is_sharded=True))


# One tile, several tiles with a ragged one, and more groups than rows.
@pytest.mark.parametrize("shape", [(48, 96), (300, 64), (3, 160)])
def test_the_sweep_matches_lalamos(shape):
    weights, factors = normal(*shape), Factors(factor(shape[1]), factor(shape[0]))
    ours = np.asarray(round_with_feedback(weights, *feedback(factors), grid=EXACT).values()).reshape(shape)
    with on_host() as host:
        preconditioner = Preconditioner.init(*map(jnp.asarray, factors))
        theirs = np.asarray(
            yaqa_round_blockwise(jnp.asarray(weights), preconditioner, IntSpec(4, 32), sharding_config=host)
        )
    # One code that falls the other way by rounding error changes all that follow it, so compare those that go first.
    np.testing.assert_allclose(ours[-3:], theirs[-3:], atol=1e-4)
    assert objective(weights, ours, factors) == pytest.approx(objective(weights, theirs, factors), rel=0.02)
    assert objective(weights, ours, factors) < objective(
        weights, round_to_nearest(weights, grid=EXACT).values(), factors
    )


def test_the_result_is_yaqas_fixed_point():
    weights, factors = normal(300, 96), Factors(factor(96), factor(300))
    inputs, outputs = map(np.asarray, feedback(factors))
    rounded = round_with_feedback(weights, inputs, outputs, grid=EXACT)
    error = weights - np.asarray(rounded.values()).reshape(weights.shape)
    again = round_groups(
        jnp.reshape(weights + outputs.T @ error @ inputs + outputs.T @ error + error @ inputs, (300, 3, 32)), EXACT
    )
    assert np.mean(np.asarray(again.codes) == np.asarray(rounded.codes)) > 0.9999


@pytest.mark.parametrize("block_size", [1, 32])
def test_the_factorization_matches_lalamos(block_size):
    matrix = factor(96)
    ours, _, succeeded = feedback_matrix(7 * matrix, 0.0, block_size=block_size)
    assert succeeded
    np.testing.assert_allclose(
        np.asarray(ours) + np.eye(96), block_ldl(jnp.asarray(matrix), block_size).tril, atol=2e-3
    )


@pytest.mark.parametrize("make", [np.eye, lambda size: np.zeros((size, size))])
def test_factors_that_say_nothing_give_round_to_nearest(make):
    weights = normal(64, 96)
    factors = Factors(make(96).astype(np.float32), make(64).astype(np.float32))
    np.testing.assert_array_equal(
        quantize(weights, factors).quantized.rounded.codes, quantize(weights).quantized.rounded.codes
    )


def test_an_input_that_was_always_zero_keeps_its_weights():
    weights, inputs = normal(64, 96), factor(96)
    inputs[5], inputs[:, 5] = 0, 0
    rounded = decompressed(quantize(weights, Factors(inputs, np.eye(64, dtype=np.float32))))
    assert np.abs(rounded - weights)[:, 5].max() < 0.3


def test_a_failed_cholesky_is_damped_until_it_works():
    vector = normal(96, 1)
    result = quantize(normal(64, 96), Factors(vector @ vector.T, factor(64)), damping=0.0)
    assert result.damping > 0
    assert np.isfinite(decompressed(result)).all()


def test_a_factor_with_a_nan_names_the_layer():
    inputs = factor(96)
    inputs[3, 3] = np.nan
    with pytest.raises(LaneError, match="the layer has no Cholesky factor"):
        quantize(normal(64, 96), Factors(inputs, factor(64)))


def test_zero_constant_and_one_signed_groups():
    weights = np.stack([np.zeros(32), np.full(32, 3.0), np.linspace(-5, -4, 32)]).astype(np.float32)
    np.testing.assert_allclose(decompressed(quantize(weights, grid=Grid())), weights, atol=0.2)


@pytest.mark.parametrize("grid", [Grid(), Grid(symmetric=True), Grid(bits=8, symmetric=True), Grid(bits=8)])
def test_lalamo_gets_the_codes_exactly(grid):
    result = quantize(normal(64, 96), Factors(factor(96), factor(64)), grid)
    np.testing.assert_array_equal(decompressed(result), np.reshape(result.quantized.rounded.values(), (64, 96)))
    back = from_lalamo(to_lalamo(result.quantized, is_sharded=True))
    assert back.grid == grid
    jax.tree.map(np.testing.assert_array_equal, back.rounded, result.quantized.rounded)


def test_round_to_nearest_with_the_rotation_is_lalamos():
    weights = normal(64, 96)
    with on_host() as host:
        theirs = HybridSpec(IntSpec(4, 32), None).compress(
            jnp.asarray(weights), key=jax.random.key(0), sharding_config=host
        )
    np.testing.assert_allclose(decompressed(quantize(weights, hadamard=True)), dense_weights(theirs), atol=1e-5)


def test_the_factors_are_rotated_with_the_weights():
    weights, factors = normal(64, 96), Factors(factor(96), factor(64))
    nearest, yaqa = (decompressed(quantize(weights, given, hadamard=True)) for given in (None, factors))
    assert objective(weights, yaqa, factors) < 0.6 * objective(weights, nearest, factors)


@pytest.mark.parametrize(("shape", "key"), [((64, 576), "group_size"), ((48, 128), "hadamard")])
def test_shapes_that_do_not_divide_are_refused(shape, key):
    with pytest.raises(LaneError) as caught:
        check_shape("the layer", shape, Grid(group_size=128), hadamard=True)
    assert caught.value.key == key


def test_feedback_inside_groups_is_yaqas_fixed_point_weight_by_weight():
    weights, factors = normal(140, 96), Factors(factor(96), factor(140))
    rounded = quantize(weights, factors, damping=0.0, candidates=4).quantized.rounded
    inputs, outputs = (np.asarray(feedback_matrix(side, 0.0, block_size=1).between) for side in factors)
    error = weights - np.asarray(rounded.values()).reshape(weights.shape)
    target = (weights + outputs.T @ error @ inputs + outputs.T @ error + error @ inputs).reshape(140, 3, 32)
    again = np.clip(np.round(target / rounded.scales[..., None] + rounded.zero_points[..., None]), 0, 15)
    assert np.mean(again == np.asarray(rounded.codes)) > 0.999


@pytest.mark.parametrize("grid", [Grid(), Grid(symmetric=True), Grid(bits=8, group_size=64)])
def test_feedback_inside_groups_and_the_scale_search_each_lower_the_stored_objective(grid):
    weights, factors = normal(64, 128), Factors(factor(128), factor(64))
    whole, inside, searched = (
        objective(weights, decompressed(quantize(weights, factors, grid, candidates=count)), factors)
        for count in (0, 1, 8)
    )
    assert whole > inside > searched


def test_the_search_keeps_degenerate_groups_exact():
    weights = np.stack([np.zeros(32), np.full(32, 3.75)]).astype(np.float32)
    result = quantize(weights, Factors(factor(32), np.eye(2, dtype=np.float32)), Grid(), candidates=8)
    np.testing.assert_array_equal(decompressed(result), weights)
