import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grids import GRIDS
from lalamo.compressed.hybrid import HybridSpec
from lalamo.compressed.int import IntSpec
from lalamo.compressed.utils.block_ldl import block_ldl
from lalamo.compressed.utils.yaqa import yaqa_round_blockwise
from lalamo.preconditioner import Preconditioner
from lalamo.weight_matrix import FullPrecisionSpec

from launcher.lane import LaneError
from launcher_jobs.formats import NumberFormat
from launcher_jobs.lanes.quantize.layer_formats import check_shape
from launcher_jobs.model.layers import stored_weights
from launcher_jobs.quant.grid import looped_pass, round_groups
from launcher_jobs.quant.grid_kernel import unrolled_pass
from launcher_jobs.quant.packing import Quantized, from_lalamo, rotation_signs, to_lalamo
from launcher_jobs.quant.quantizer import Matrix, Method, quantize_batch, round_on_device
from launcher_jobs.quant.rounding import feedback_matrix
from launcher_jobs.quant.sensitivity import Feeding, sensitivity
from launcher_jobs.runtime.mesh import on_device, on_host
from launcher_jobs.sketch.blocks import split_outputs
from launcher_jobs.sketch.fisher import Factors

EXACT = NumberFormat(scale_dtype="float32")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def factor(size, seed=1):
    samples = normal(2 * size, size, seed=seed) @ (normal(size, size, seed=seed + 1) * np.geomspace(1, 0.1, size)).T
    matrix = samples.T @ samples
    return (matrix / np.diag(matrix).mean() + 0.01 * np.eye(size)).astype(np.float32)


def objective(weights, rounded, factors):
    error = weights - np.asarray(rounded).reshape(weights.shape)
    return np.sum(factors.output @ error @ factors.input * error)


def triangles(factors):
    return jax.tree.map(lambda side: side[np.tril_indices(len(side))], factors)


def quantize(weights, factors=None, grid=EXACT, hadamard=False, damping=0.01, warn=pytest.fail, **extras):
    signs, matrix = rotation_signs(*weights.shape, hadamard=hadamard), Matrix("the layer", weights, triangles(factors))
    with on_device(jax.devices()[0]):
        return Quantized(
            quantize_batch([matrix], 1, signs, grid, Method(damping, damping, **extras), warn)[0], signs, grid
        )


def decompressed(result):
    return stored_weights(to_lalamo(result, is_sharded=True))


# One tile, several tiles with a ragged one, and more groups than rows.
@pytest.mark.parametrize("shape", [(32, 96), (300, 448), (3, 160)])
def test_the_sweep_matches_lalamos(shape):
    weights, factors = normal(*shape), Factors(factor(shape[1]), factor(shape[0]))
    ours = decompressed(quantize(weights, factors, damping=0.0))
    with on_host() as host:
        preconditioner = Preconditioner.init(*map(jnp.asarray, factors))
        theirs = np.asarray(
            yaqa_round_blockwise(jnp.asarray(weights), preconditioner, IntSpec(4, 32), sharding_config=host)
        )
    # One code that falls the other way by rounding error changes all that follow it, so compare those that go first.
    np.testing.assert_allclose(ours[-3:], theirs[-3:], atol=1e-4)
    assert objective(weights, ours, factors) == pytest.approx(objective(weights, theirs, factors), rel=0.02)
    assert objective(weights, ours, factors) < objective(weights, decompressed(quantize(weights)), factors)


@pytest.mark.parametrize("two_sided", [True, False])
@pytest.mark.parametrize("candidates", [0, 4])
def test_the_result_is_yaqas_fixed_point(two_sided, candidates):
    """Group by group with no candidates, and weight by weight with some, in the order of the factors' diagonals."""
    weights, factors = normal(140, 448), Factors(factor(448), factor(140) if two_sided else None)
    rounded = quantize(weights, factors, damping=0.0, candidates=candidates, reorder=True).rounded
    diagonal = np.diag(factors.input).reshape(-1, 32)
    columns = np.concatenate([32 * group + np.argsort(diagonal[group]) for group in np.argsort(diagonal.sum(1))])
    rows, outputs = np.arange(140), np.zeros((140, 140))
    inputs = np.asarray(
        feedback_matrix(factors.input[np.ix_(columns, columns)], 0, block_size=1 if candidates else 32)[0]
    )
    if two_sided:
        rows = np.argsort(np.diag(factors.output))
        outputs = np.asarray(feedback_matrix(factors.output[np.ix_(rows, rows)], 0, block_size=1).between)
    target, error = weights.copy(), (weights - rounded.values().reshape(weights.shape))[np.ix_(rows, columns)]
    target[np.ix_(rows, columns)] += outputs @ error @ inputs.T + outputs @ error + error @ inputs.T
    target = target.reshape(rounded.codes.shape)
    again = np.clip(np.round(target / rounded.scales[..., None] + rounded.zero_points[..., None]), 0, 15)
    assert np.mean((again if candidates else round_groups(target, EXACT).codes) == rounded.codes) > 0.9995


def test_a_batch_gives_each_matrix_its_own_result():
    given = [(normal(64, 96, seed=seed), Factors(factor(96, seed), factor(64, seed))) for seed in (1, 2)]
    matrices = [Matrix("a layer", weights, triangles(factors)) for weights, factors in given]
    with on_device(jax.devices()[1]):
        batch = quantize_batch(
            matrices, 3, rotation_signs(64, 96, hadamard=False), EXACT, Method(0.01, 0.01), pytest.fail
        )
    for (weights, factors), rounded in zip(given, batch, strict=True):
        assert np.mean(rounded.codes == quantize(weights, factors).rounded.codes) > 0.99


@pytest.mark.parametrize("block_size", [1, 32])
def test_the_factorization_matches_lalamos(block_size):
    matrix = factor(96)
    ours = feedback_matrix(7 * matrix, 0.0, block_size=block_size)
    assert ours.exists
    np.testing.assert_allclose(
        np.asarray(ours.between).T + np.eye(96), block_ldl(jnp.asarray(matrix), block_size).tril, atol=2e-3
    )


@pytest.mark.parametrize("make", [np.eye, lambda size: np.zeros((size, size))])
def test_factors_that_say_nothing_give_round_to_nearest(make):
    weights = normal(64, 96)
    factors = Factors(make(96).astype(np.float32), make(64).astype(np.float32))
    np.testing.assert_array_equal(quantize(weights, factors).rounded.codes, quantize(weights).rounded.codes)


def test_an_input_that_was_always_zero_keeps_its_weights():
    weights, inputs = normal(64, 96), factor(96)
    inputs[5], inputs[:, 5] = 0, 0
    rounded = decompressed(quantize(weights, Factors(inputs, np.eye(64, dtype=np.float32))))
    assert np.abs(rounded - weights)[:, 5].max() < 0.3


def test_a_failed_cholesky_is_damped_until_it_works():
    vector = normal(96, 1)
    warnings = []
    result = quantize(normal(64, 96), Factors(vector @ vector.T, factor(64)), damping=0.0, warn=warnings.append)
    assert warnings == ["the layer needed damping 0.001 for its Cholesky factor."]
    assert np.isfinite(decompressed(result)).all()


def test_a_factor_with_a_nan_names_the_layer():
    inputs = factor(96)
    inputs[3, 3] = np.nan
    with pytest.raises(LaneError, match="the layer has no Cholesky factor"):
        quantize(normal(64, 96), Factors(inputs, factor(64)))


def test_zero_constant_and_one_signed_groups():
    weights = np.stack([np.zeros(32), np.full(32, 3.0), np.linspace(-5, -4, 32)]).astype(np.float32)
    np.testing.assert_allclose(decompressed(quantize(weights, grid=NumberFormat())), weights, atol=0.2)


@pytest.mark.parametrize(
    "grid", [NumberFormat(), NumberFormat(symmetric=True), NumberFormat(bits=8, symmetric=True), NumberFormat(bits=8)]
)
def test_lalamo_gets_the_codes_exactly(grid):
    result = quantize(normal(64, 96), Factors(factor(96), factor(64)), grid)
    np.testing.assert_array_equal(decompressed(result), np.reshape(result.rounded.values(), (64, 96)))
    back = from_lalamo(to_lalamo(result, is_sharded=True))
    assert back.format == grid
    jax.tree.map(np.testing.assert_array_equal, back.rounded, result.rounded)


def test_round_to_nearest_with_the_rotation_is_lalamos():
    weights = normal(64, 96)
    with on_host() as host:
        theirs = HybridSpec(IntSpec(4, 32), None).compress(
            jnp.asarray(weights), key=jax.random.key(0), sharding_config=host
        )
    np.testing.assert_allclose(decompressed(quantize(weights, hadamard=True)), stored_weights(theirs), atol=1e-5)


def test_the_factors_are_rotated_with_the_weights():
    weights, factors = normal(64, 96), Factors(factor(96), factor(64))
    nearest, yaqa = (decompressed(quantize(weights, given, hadamard=True)) for given in (None, factors))
    assert objective(weights, yaqa, factors) < 0.6 * objective(weights, nearest, factors)


@pytest.mark.parametrize(("shape", "key"), [((64, 576), "group_size"), ((48, 128), "hadamard")])
def test_shapes_that_do_not_divide_are_refused(shape, key):
    with pytest.raises(LaneError) as caught:
        check_shape("the layer", *shape, NumberFormat(4, 128, hadamard=True))
    assert caught.value.key == key


def test_the_search_moves_scales_and_zero_points():
    weights, nothing = normal(64, 96), Factors(np.eye(96, dtype=np.float32), np.eye(64, dtype=np.float32))
    nearest, searched = quantize(weights), quantize(weights, nothing, candidates=16)
    assert np.mean(nearest.rounded.scales != searched.rounded.scales) > 0.5
    assert np.mean(nearest.rounded.zero_points != searched.rounded.zero_points) > 0.02
    before, after = (np.square(decompressed(each) - weights).reshape(-1, 32).sum(1) for each in (nearest, searched))
    assert (after <= before * 1.0001).all() and np.mean(after < before) > 0.5


@pytest.mark.parametrize(
    "grid",
    [NumberFormat(), NumberFormat(symmetric=True), NumberFormat(bits=8, group_size=64), NumberFormat(group_size=128)],
)
def test_feedback_inside_groups_and_the_scale_search_each_lower_the_stored_objective(grid):
    weights, factors = normal(64, 128), Factors(factor(128), factor(64))
    whole, inside, searched = (
        objective(weights, decompressed(quantize(weights, factors, grid, candidates=count)), factors)
        for count in (0, 1, 8)
    )
    assert whole > inside > searched


def test_the_search_keeps_degenerate_groups_exact():
    weights = np.stack([np.zeros(32), np.full(32, 3.75)]).astype(np.float32)
    result = quantize(weights, Factors(factor(32), np.eye(2, dtype=np.float32)), NumberFormat(), candidates=8)
    np.testing.assert_array_equal(decompressed(result), weights)


@pytest.mark.parametrize("grid", [NumberFormat(), GRIDS["signed 3 bits"], GRIDS["a table"]])
def test_the_kernels_pass_is_the_loops(grid):
    """Its arithmetic, on plain arrays. test_check.py lowers the kernel, and benchmarks/rounding.py runs it."""
    generator = np.random.default_rng(0)
    groups, samples = generator.standard_normal((50, 32), np.float32), generator.standard_normal((32, 40), np.float32)
    lower = np.linalg.cholesky(samples @ samples.T)
    scales, zero_points = generator.uniform(0.2, 0.4, (50, 3)).astype(np.float32), np.full((50, 3), 7, np.float32)
    if grid.levels:
        scales, zero_points = scales / 16, np.full_like(scales, grid.middle_code)
    relative = np.where(np.eye(32, dtype=bool), lower, lower / np.diagonal(lower))
    codes, cost = unrolled_pass(lambda i: groups[:, i, None], relative.item, scales, zero_points, grid)
    expected_codes, expected_cost = looped_pass(groups, lower[None], scales, zero_points, grid)
    np.testing.assert_array_equal(codes, expected_codes)
    np.testing.assert_allclose(cost, expected_cost, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRIDS)
def test_every_grid_is_rounded_onto_and_stored_exactly(name):
    # So small that float16 scales are subnormal in some rows.
    grid, weights = GRIDS[name], normal(32, 64) * np.geomspace(1e-4, 1, 32, dtype=np.float32)[:, None]
    weights[0], inputs = 0, factor(64)
    nearest, searched = quantize(weights, grid=grid), quantize(weights, Factors(inputs), grid, candidates=8)
    for result in (nearest, searched):
        codes, scales, _ = result.rounded
        assert set(np.unique(codes)) <= set(grid.codes) and {grid.codes[0], grid.codes[-1]} <= set(np.unique(codes))
        assert (scales == scales.astype(jnp.dtype(grid.scale_dtype))).all() and (scales < 0).any() == grid.signed_scales
        stored, values = decompressed(result), np.reshape(result.rounded.values(), weights.shape)
        assert (np.abs(stored - values) <= 1e-6 * grid.float_offset * np.abs(values).max(1, keepdims=True)).all()
    levels = (np.array(grid.codes) - nearest.rounded.zero_points[..., None]) * nearest.rounded.scales[..., None]
    distances = np.abs(weights.reshape(32, -1, grid.group_size, 1) - levels[:, :, None]).min(-1).reshape(weights.shape)
    np.testing.assert_allclose(np.abs(decompressed(nearest) - weights), distances, rtol=1e-3, atol=1e-6)
    factors = Factors(inputs, np.eye(32))
    assert objective(weights, decompressed(searched), factors) < 0.8 * objective(
        weights, decompressed(nearest), factors
    )


@pytest.mark.parametrize(
    ("name", "bits"), [("a table", 4.5), ("float offsets", 5), ("signed 4 bits", 4.5), ("3 bits", 3 + 19 / 32)]
)
def test_bits_per_weight_are_those_of_llama_cpps_types(name, bits):
    """IQ4_NL, Q4_1 and Q4_0, and then a grid with whole zero points."""
    assert GRIDS[name].bits_per_weight == bits == 8 * GRIDS[name].true_bytes((64, 128)) / (64 * 128)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [0, 1, 2])
def test_the_predicted_divergence_is_the_undamped_objective(blocks):
    weights, inputs, outputs = normal(128, 96), 5 * factor(96), np.eye(128, dtype=np.float32)
    stored = Factors(inputs[np.tril_indices(96)])
    if blocks:
        parts = [(1 + 3 * block) * factor(128 // blocks, seed=block + 3) for block in range(blocks)]
        lower = np.stack([part[np.tril_indices(len(part))] for part in parts])
        stored = stored._replace(output=lower if blocks > 1 else lower[0])
        for rows, part in zip(split_outputs(np.arange(128), blocks), parts, strict=True):
            outputs[np.ix_(rows, rows)] = part
    signs, predictions = rotation_signs(128, 96, hadamard=True), []
    with on_device(jax.devices()[0]):
        arguments = 1, signs, EXACT, Method(0.1, 0.5, reorder=True), pytest.fail, predictions.append
        (rounded,) = round_on_device([Matrix("a layer", weights, stored)], *arguments)
    exact = Factors(inputs, outputs)
    expected = objective(weights, decompressed(Quantized(rounded, signs, EXACT)), exact) / (2 * np.trace(outputs))
    assert np.asarray(predictions[0])[0] == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("hadamard", [True, False])
@pytest.mark.parametrize("dominance", [0, 300])
def test_the_kl_is_foreseen_and_predicted_even_if_a_few_directions_make_up_the_trace(dominance, hadamard):
    def with_dominant_directions(size):
        directions = normal(size, 3, seed=7)
        return factor(size) + dominance * directions @ directions.T / 3

    weights, factors = normal(256, 192), Factors(with_dominant_directions(192), with_dominant_directions(256))
    signs, predictions, nearest = rotation_signs(256, 192, hadamard=hadamard), [], decompressed(quantize(weights))
    with on_device(jax.devices()[0]):
        arguments = 1, signs, EXACT, Method(0.1, 0.5, candidates=1, reorder=True), pytest.fail, predictions.append
        (rounded,) = round_on_device([Matrix("a layer", weights, triangles(factors))], *arguments)
    fed, plain = (
        objective(weights, values, factors) / (2 * np.trace(factors.output))
        for values in (decompressed(Quantized(rounded, signs, EXACT)), nearest)
    )
    assert np.asarray(predictions[0])[0] == pytest.approx(fed, rel=1 / 3 if dominance else 0.05)

    with on_host() as host:
        matrix = FullPrecisionSpec().compress(jnp.asarray(weights), sharding_config=host)
    distortion = np.square(weights - nearest).mean() / np.square(weights).mean()
    # With few directions that count, the errors of one rounding are far from their expectation.
    for actual, feeding, noise in (
        (fed, Feeding(0.1, 0.5, reorder=True), 2 if dominance else 1.1),
        (plain, Feeding(), 3 if dominance else 1.1),
    ):
        foreseen = sensitivity("a layer", matrix, triangles(factors), None, hadamard, feeding) * distortion / 2
        assert 1 / noise < foreseen / actual < noise
