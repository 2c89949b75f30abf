import signal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lalamo.preconditioner import PreconditionerDict
from stock import interrupted_at, log_probs_of, write_records

from launcher.lane import LaneError, Shard
from launcher_jobs.core.calibrator import Calibrator, passes_of
from launcher_jobs.core.forward import positions_like
from launcher_jobs.core.mesh import device_sharding, on_host
from launcher_jobs.core.model import linear_layers, with_layers
from launcher_jobs.core.sequences import Sequences
from launcher_jobs.core.sketch import fisher_step, probe, probe_keys
from launcher_jobs.core.sketch_store import load_sketch
from launcher_jobs.core.symmetric import (
    add_products,
    from_triangle,
    of_unit_norm,
    quadratic_form,
    to_triangle,
    trace,
    zero_panels,
)
from launcher_jobs.core.taps import tapped_backward


def assert_close(actual, expected):
    def close(left, right):
        np.testing.assert_allclose(left, right, atol=1e-4 * np.abs(np.asarray(right)).max())

    jax.tree.map(close, actual, expected)


def lower(matrix):
    return matrix[np.tril_indices(len(matrix))]


def sketch_of(network, tokens, lengths, kind, passes=3, widest=np.inf):
    kinds = passes_of(kind, passes)
    calibrator = Calibrator(network, range(2), kinds, widest, "signs", 7)
    for each in kinds:
        calibrator.begin(each)
        calibrator.add(each, Sequences(tokens, np.int32(lengths), None, None), range(4, 4 + len(tokens)), 4)
    return calibrator.sketch(1)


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


def test_sketch_a_is_the_power_iteration_that_starts_from_ldlq(network):
    tokens, lengths = random_tokens(8), np.int32([8, 5, 8, 2])
    *trail, (carry, _) = network.walk(jnp.asarray(tokens))
    gradient = fisher_step(network.ends, carry, lengths, np.arange(4, 8, dtype=np.int32), 7, labels="signs")
    for index in (2, 1):
        gradient, taps = jax.jit(tapped_backward)(network.blocks[index], *trail[index], gradient)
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
    hidden = np.asarray(carry.hidden)[counted]
    assert_close(a[".embedding", ".embedding"].input, lower(hidden.T @ hidden))


@pytest.mark.parametrize("labels", ["signs", "sampled"])
def test_the_probes_second_moment_is_the_fisher_matrix(labels):
    p = np.float32([0.6, 0.25, 0.1, 0.04, 0.01])
    grid = jnp.zeros((200, 200), jnp.int32)
    keys = probe_keys(grid + jnp.arange(200)[:, None], grid + jnp.arange(200), 0).reshape(-1)
    weights = np.asarray(jax.vmap(lambda key: probe(jnp.log(p), key, labels))(keys), np.float64)
    gradients = weights - p * weights.sum(1, keepdims=True)
    np.testing.assert_allclose(gradients.T @ gradients / len(keys), np.diag(p) - np.outer(p, p), atol=0.005)


@settings(max_examples=4)
@given(st.integers(300, 1700))
def test_panels_hold_a_symmetric_matrix(size):
    @jax.jit
    def computed(vectors):
        panels = add_products(zero_panels((), size, device_sharding("replicated")), vectors, vectors)
        return panels, quadratic_form(of_unit_norm(panels), vectors)

    vectors = np.random.default_rng(size).standard_normal((1, 6, size), np.float32)
    (panels, forms), whole = computed(vectors), vectors[0].T @ vectors[0]
    assert_close(from_triangle(jnp.asarray(to_triangle(panels))), whole)
    assert trace(to_triangle(panels)) == pytest.approx(whole.trace(), rel=1e-5)
    assert_close(forms[0], (vectors[0] @ whole * vectors[0]).sum(1) / np.linalg.norm(whole))


def test_lalamo_reads_the_sketch(sketch, model):
    restored = PreconditionerDict.restore(sketch / "sketch")
    assert set(restored) == set(PreconditionerDict.init_for_model(model))
    table = restored[".decoder", ".embedding", ".embedding"]
    assert table.input_block is None and len(table.output_block) == 64
    for path, matrix in linear_layers(model.decoder).items():
        factors = restored[".decoder", *path]
        assert (len(factors.output_block), len(factors.input_block)) == matrix.shape
        assert float(jnp.trace(factors.input_block)) == pytest.approx(float(jnp.trace(factors.output_block)), rel=1e-4)


@pytest.mark.parametrize("prompts", [False, True])
def test_merged_shards_equal_one_pass(run_lane, imported, texts, prompts):
    data = "builtin:prompts" if prompts else texts / "train.txt"
    settings = {"model": imported, "data": data, "samples": 7, "tokens": 64}
    whole, counts = run_lane("yaqa.calibrate", **settings)
    shards = [run_lane("yaqa.calibrate", {"shard": Shard(index, 2)}, **settings)[0] for index in range(2)]
    merged, merged_counts = run_lane("yaqa.calibrate", merge=shards, **settings)
    assert merged_counts == counts and counts["samples"] == 7
    assert_close(load_sketch(merged / "sketch"), load_sketch(whole / "sketch"))
    np.testing.assert_array_equal(np.load(merged / "seen.npy"), np.load(whole / "seen.npy"))


@pytest.mark.parametrize("kind", ["b", "a", "ldlq"])
def test_layer_groups_and_interruptions_change_nothing(run_lane, imported, texts, tmp_path, kind):
    settings = {"model": imported, "data": texts / "train.txt", "samples": 12, "tokens": 32, "sketch": kind}
    whole, _ = run_lane("yaqa.calibrate", **settings)
    settings["layer_groups"], steps = 2, 3 * len(passes_of(kind, 3))
    with pytest.raises(SystemExit):
        killed = {"output": tmp_path, "progress": interrupted_at(2, "calibrating")}
        run_lane("yaqa.calibrate", killed, **settings, checkpoint_seconds=0)
    shown = []

    def progress(label, done, total):
        shown.append(done)
        if shown.count(steps + 2) == 1 and done == steps + 2:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        run_lane("yaqa.calibrate", {"output": tmp_path, "progress": progress}, **settings)
    run_lane("yaqa.calibrate", {"output": tmp_path, "progress": progress}, **settings)
    # Each attempt, and each group, first shows where it starts.
    assert shown == [*range(1, steps + 1), steps, steps + 1, steps + 2, *range(steps + 2, 2 * steps + 1)]
    assert_close(load_sketch(tmp_path / "sketch"), load_sketch(whole / "sketch"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["provenance.json", "seen.npy", "sketch"]


def test_answers_are_not_written_twice(run_lane, imported, tmp_path):
    settings, labels = {"model": imported, "samples": 4, "tokens": 64}, set()
    with pytest.raises(SystemExit):
        run_lane("yaqa.calibrate", {"output": tmp_path, "progress": interrupted_at(0, "calibrating")}, **settings)
    _, counts = run_lane(
        "yaqa.calibrate", {"output": tmp_path, "progress": lambda label, *_: labels.add(label)}, **settings
    )
    assert labels == {"calibrating"} and counts == run_lane("yaqa.calibrate", **settings)[1]


def test_ragged_rows_all_count_and_padding_changes_nothing(run_lane, imported, tmp_path):
    data = write_records(tmp_path / "a.jsonl", {"text": " the" * 423}, {"text": " a river" * 18})
    (tight, counts), (loose, same) = (
        run_lane("yaqa.calibrate", model=imported, data=data, samples=2, tokens=tokens, batch_size=size)
        for tokens, size in ((423, 1), (500, 2))
    )
    assert counts == same == {"samples": 2, "tokens": 459}
    assert_close(load_sketch(loose / "sketch"), load_sketch(tight / "sketch"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("short.txt", "the river\nthe town\nthe bird\n", "has 28 bytes, too few for 128 sequences"),
        ("short.jsonl", '{"text": "the river"}\n' * 3, "gives 3 sequences of up to 256 tokens, not 128"),
    ],
)
def test_too_little_text_is_refused_before_any_compute(run_lane, imported, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(LaneError, match=message):
        run_lane("yaqa.calibrate", {"progress": pytest.fail}, model=imported, data=tmp_path / name)


def test_one_repeated_token_still_quantizes(run_lane, imported, texts, tmp_path):
    (tmp_path / "same.txt").write_text(" the" * 8)
    sketch, _ = run_lane("yaqa.calibrate", model=imported, data=tmp_path / "same.txt", samples=1, tokens=8)
    warnings = []
    quantized, _ = run_lane("quantize", {"warn": warnings.append}, model=imported, sketch=sketch, damping=0.0)
    assert "needed damping" in warnings[0]
    assert np.isfinite(
        run_lane("eval", model=quantized, original=imported, data=texts / "test.txt", samples=4, tokens=32)[1]["kl"]
    )
