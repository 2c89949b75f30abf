import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lalamo.preconditioner import PreconditionerDict

from launcher.lane import LaneError, Shard
from launcher_jobs.core.forward import hidden_states, log_probabilities
from launcher_jobs.core.model import linear_layers, with_layers
from launcher_jobs.core.sketch import empty_sums, fisher_loss, sample_labels, sketch_step
from launcher_jobs.core.sketch_store import load_sketch


def assert_close(actual, expected):
    def close(left, right):
        np.testing.assert_allclose(left, right, atol=1e-4 * np.abs(np.asarray(right)).max())

    jax.tree.map(close, actual, expected)


# Short sequences go through Gram products, and long ones through the gradient itself.
@pytest.mark.parametrize("width", [8, 300])
def test_the_sketch_is_made_of_each_sequences_own_gradient(decoder, width):
    tokens = jnp.asarray(np.random.default_rng(0).integers(2, 384, (3, width)), jnp.int32)
    lengths, samples = [width, 5, 0], jnp.array([4, 9, 0])
    sums = sketch_step(decoder, empty_sums(decoder), tokens, jnp.array(lengths), samples, 7)

    @jax.jit
    def gradient(layers, row, sample):
        return jax.grad(
            lambda layers: fisher_loss(with_layers(decoder, layers), row, jnp.array([row.size]), sample, 7)
        )(layers)

    # Each sequence alone and without its padding.
    gradients = [
        gradient(linear_layers(decoder), tokens[row : row + 1, : lengths[row]], samples[row : row + 1])
        for row in (0, 1)
    ]
    assert len(sums) == 8
    for path, factors in sums.items():
        each = [np.asarray(layers[path].weights) for layers in gradients]
        assert_close(factors.input, sum(matrix.T @ matrix for matrix in each))
        assert_close(factors.output, sum(matrix @ matrix.T for matrix in each))


def test_labels_are_drawn_from_the_models_softmax(decoder):
    log_probs = log_probabilities(decoder, 3 * hidden_states(decoder, jnp.array([[5]])))
    grid = jnp.zeros((80, 100), jnp.int32)
    labels = sample_labels(
        jnp.broadcast_to(log_probs, (80, 100, 384)), grid + jnp.arange(80)[:, None], grid + jnp.arange(100), 0
    )
    np.testing.assert_allclose(np.bincount(np.ravel(labels), minlength=384) / 8000, np.exp(log_probs[0, 0]), atol=0.02)


def test_lalamo_reads_the_sketch(sketch, model):
    restored = PreconditionerDict.restore(sketch / "sketch")
    assert set(restored) == {path for path in PreconditionerDict.init_for_model(model) if ".embedding" not in path}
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
    assert_close(load_sketch(merged), load_sketch(whole))
    np.testing.assert_array_equal(np.load(merged / "seen.npy"), np.load(whole / "seen.npy"))


def test_too_little_text_is_refused_with_the_real_count(run_lane, imported, tmp_path):
    (tmp_path / "short.txt").write_text("the river\nthe town\nthe bird\n")
    with pytest.raises(LaneError, match="gives 1 sequences of up to 256 tokens, not 128"):
        run_lane("yaqa.calibrate", model=imported, data=tmp_path / "short.txt")


def test_one_repeated_token_still_quantizes(run_lane, imported, texts, tmp_path):
    (tmp_path / "same.txt").write_text(" the" * 8)
    sketch, _ = run_lane("yaqa.calibrate", model=imported, data=tmp_path / "same.txt", samples=1, tokens=8)
    warnings = []
    quantized, _ = run_lane("quantize", {"warn": warnings.append}, model=imported, sketch=sketch, damping=0.0)
    assert "needed damping" in warnings[0]
    assert np.isfinite(
        run_lane("eval", model=quantized, original=imported, data=texts / "test.txt", samples=4, tokens=32)[1]["kl"]
    )
