import json
import re
import shutil
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from stock import arrays, weights

from launcher.lane import Context, LaneError
from launcher_jobs.core.dataset_store import Dataset, shard_paths
from launcher_jobs.core.distill import Batch, Schedule, loss_step
from launcher_jobs.core.forward import Carry, log_probabilities
from launcher_jobs.core.grid import Grid
from launcher_jobs.core.loss import top_k_kl
from launcher_jobs.core.masters import Frozen, Master, Rates, dense, storable_scales
from launcher_jobs.core.model import load_model
from launcher_jobs.core.rotation import Signs
from launcher_jobs.core.teacher import Targets
from launcher_jobs.core.trainer import Trainer, batch_samples

STILL = dict.fromkeys(("learning_rate", "scale_learning_rate", "zero_point_learning_rate", "norm_learning_rate"), 0.0)


def test_the_top_k_loss_is_a_lower_bound_that_reaches_the_full_kl():
    teacher, student = (
        np.asarray(jax.nn.log_softmax(2 * jax.random.normal(jax.random.key(seed), (2, 5, 50)))) for seed in (0, 1)
    )

    def bound(k, student=student):
        ids = np.argsort(-teacher)[..., :k].astype(np.int32)
        top = np.take_along_axis(teacher, ids, -1)
        return np.asarray(top_k_kl(jnp.asarray(student), Targets(ids, top, np.maximum(0, 1 - np.exp(top).sum(-1)))))

    assert (bound(1) > 0).all() and (bound(1) <= bound(10) + 1e-6).all() and (bound(10) < bound(50)).all()
    np.testing.assert_allclose(bound(50), (np.exp(teacher) * (teacher - student)).sum(-1), atol=1e-4)
    np.testing.assert_allclose(bound(10, teacher), 0, atol=1e-5)


def test_every_sample_is_seen_once_an_epoch():
    order = np.concatenate([batch_samples(step, 4, 6, seed=0) for step in range(3)])
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6))
    assert order[:6].tolist() != order[6:].tolist()


def test_training_starts_from_the_quantized_model_and_has_its_kl(run_lane, imported, texts, quantized):
    settings = {"data": texts / "test.txt", "samples": 4, "tokens": 32}
    dataset, _ = run_lane("qad.dataset", model=imported, top_k=384, **settings)
    trained, metrics = run_lane("qad.train", model=quantized, data=dataset, validation=dataset, steps=1, **STILL)
    assert metrics["start_kl"] == pytest.approx(metrics["train_kl"], rel=1e-5) and metrics["tokens"] == 128
    assert weights(trained) == weights(quantized)
    assert metrics["train_kl"] == pytest.approx(
        run_lane("eval", model=quantized, original=imported, **settings)[1]["kl"], rel=1e-3
    )


@pytest.fixture(scope="module")
def nearest(run_lane, imported):
    return run_lane("quantize", model=imported)[0]


@pytest.mark.parametrize(
    ("part", "rates", "share"),
    [
        ("weights", {"learning_rate": 0.01}, 0.9),
        ("scales", {"scale_learning_rate": 0.002}, 0.9),
        ("zero_points", {"learning_rate": 0.01, "zero_point_learning_rate": 0.01}, 0.9),
        ("norm.scales", {"norm_learning_rate": 0.002}, 1),
    ],
)
def test_each_part_learns(run_lane, imported, texts, dataset, nearest, part, rates, share):
    trained, _ = run_lane(
        "qad.train", model=nearest, data=dataset, steps=100, batch_size=16, microbatch_size=16, **STILL | rates
    )
    before, after = arrays(nearest), arrays(trained)
    changed = {re.search(r"(norm\.)?\w+$", name)[0] for name in before if (before[name] != after[name]).any()}
    assert changed == {part} | ({"weights"} if part == "zero_points" else set())
    scores = [
        run_lane("eval", model=each, original=imported, data=texts / "test.txt", tokens=32)[1]["kl"]
        for each in (nearest, trained)
    ]
    assert scores[1] < share * scores[0]


def test_a_zero_point_is_pulled_only_by_weights_beyond_the_grid():
    frozen = Frozen(jnp.ones((1, 2)), jnp.zeros((1, 2), jnp.uint32), Signs(None, None), Grid(group_size=2))
    master = Master(jnp.array([[[-8.2, 7.4], [3.0, 7.6]]]), jnp.zeros((1, 2)), jnp.full((1, 2), 8.0))
    assert dense(master, frozen).tolist() == [[-8, 7, 3, 7]]
    assert jax.grad(lambda master: dense(master, frozen).sum())(master).zero_points.tolist() == [[0, -1]]
    assert dense(master._replace(zero_points=jnp.full((1, 2), 7.0)), frozen).tolist() == [[-7, 7, 3, 8]]


def test_the_best_checkpoint_is_kept(run_lane, imported, nearest, dataset, texts):
    text = {"data": texts / "test.txt", "samples": 8, "tokens": 32}
    validation, _ = run_lane("qad.dataset", model=imported, top_k=384, **text)
    settings = {"model": nearest, "data": dataset, "validation": validation, "steps": 8, "validations": 8}
    with mock.patch.object(Schedule, "rates", lambda self, step: Rates(0.0, 0.003 if step < 4 else 0.3, 0.0, 0.0)):
        trained, metrics = run_lane("qad.train", **settings)
    scores = [each["kl"] for each in json.loads((trained / "losses.json").read_text())["validation"]]
    assert scores[-1] > scores[0] > scores[metrics["best_step"]] == min(scores) == metrics["validation_kl"]
    with pytest.raises(LaneError, match="overlap"):
        run_lane("eval", model=trained, original=imported, **text)
    (trained / "model/seen.npy").unlink()
    assert run_lane("eval", model=trained, original=imported, **text)[1]["kl"] == pytest.approx(min(scores), rel=1e-3)


def test_a_model_that_only_gets_worse_is_returned_as_it_was(run_lane, quantized, dataset):
    warnings = []
    trained, metrics = run_lane(
        "qad.train", {"warn": warnings.append}, model=quantized, data=dataset, steps=2, scale_learning_rate=0.5
    )
    assert weights(trained) == weights(quantized) and metrics["best_step"] == 0
    assert "no step beat the starting model" in warnings[0]


def test_held_out_rows_are_never_trained_on(run_lane, quantized, dataset):
    with mock.patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
        run_lane("qad.train", model=quantized, data=dataset, steps=24)
    assert {row for call in step.call_args_list for row in call.args[2]} == set(range(43))


def test_microbatches_change_nothing(run_lane, nearest, dataset):
    whole, split = (
        json.loads((run_lane("qad.train", model=nearest, data=dataset, steps=4, batch_size=10, microbatch_size=size)[0] / "losses.json").read_text())
        for size in (16, 4)
    )  # fmt: skip
    assert split["train_kl"] == pytest.approx(whole["train_kl"], rel=1e-3)


def random_batch(tokens):
    generator = np.random.default_rng(0)
    top = generator.integers(384, size=(2, tokens, 1), dtype=np.int32)
    targets = Targets(top, np.full(top.shape, np.log(0.5), np.float32), np.full((2, tokens), 0.5, np.float32))
    return Carry(generator.standard_normal((2, tokens, 64), np.float32), {}), Batch(
        top[..., 0], np.int32([tokens, 9]), targets
    )


def test_the_chunked_loss_is_the_plain_one_and_never_holds_all_the_logits(network):
    carry, batch = random_batch(2048)

    def plain(hidden):
        divergences = top_k_kl(log_probabilities(network.ends, hidden), batch.targets)
        return (divergences[0, :-1].sum() + divergences[1, :8].sum()) / 2055

    loss, gradient = loss_step(network.ends, carry, batch, 2055.0)
    expected, expected_gradient = jax.jit(jax.value_and_grad(plain))(carry.hidden)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(gradient.hidden, expected_gradient, atol=1e-8)
    memory = loss_step.lower(network.ends, carry, batch, 2055.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 2048 * 384 * 4


def test_half_precision_logits_at_their_limit_give_finite_gradients(network):
    carry, batch = random_batch(16)
    table = np.asarray(network.ends.embedding.embedding.weights)
    hidden = jnp.asarray(carry.hidden * 6e4 / np.abs(carry.hidden @ table.T).max(), jnp.float16)
    loss, gradient = loss_step(network.ends, Carry(hidden, {}), batch, 23.0)
    assert 1e4 < loss < np.inf and np.isfinite(gradient.hidden).all() and np.asarray(gradient.hidden).any()


def test_zero_and_constant_groups_train(run_lane, tiny_folder, dataset, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "flat")
    stored = load_file(folder / "model.safetensors")
    stored["model.layers.0.mlp.down_proj.weight"][:2, :32] = [[0], [0.25]]
    save_file(stored, folder / "model.safetensors")
    trained, metrics = run_lane(
        "qad.train", model=run_lane("quantize", model=folder, hadamard=False)[0], data=dataset, steps=8
    )
    assert metrics["best_step"] > 0 and all(np.isfinite(array).all() for array in arrays(trained).values())


def test_masters_are_float32(quantized):
    trainer = Trainer(load_model(quantized), Context(output=quantized), Rates(1, 1, 1, 1), 4, 0)
    assert {leaf.dtype for leaf in jax.tree.leaves([block.masters for block in trainer.state])} == {np.dtype("float32")}


@pytest.mark.parametrize("how", ["told to stop", "killed"])
def test_a_resumed_run_ends_with_the_same_weights(run_lane, nearest, dataset, tmp_path, how):
    settings = {"model": nearest, "data": dataset, "steps": 8, "learning_rate": 0.02}
    settings["checkpoint_seconds"] = 0 if how == "killed" else 3600
    undisturbed, _ = run_lane("qad.train", **settings)

    def interrupt(label, done, total):
        if done == 4 and how == "killed":
            raise SystemExit
        if done == 3 and how == "told to stop":
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        run_lane("qad.train", {"output": tmp_path, "progress": interrupt}, **settings)
    assert not (tmp_path / "model").exists()
    steps = []
    run_lane("qad.train", {"output": tmp_path, "progress": lambda _, done, __: steps.append(done)}, **settings)
    assert steps == [3, 4, 5, 6, 7, 8]
    assert weights(tmp_path) == weights(undisturbed) != weights(nearest)
    assert json.loads((tmp_path / "losses.json").read_text()) == json.loads((undisturbed / "losses.json").read_text())


def test_a_nan_never_reaches_a_checkpoint(run_lane, quantized, dataset, tmp_path):
    poisoned = shutil.copytree(dataset, tmp_path / "data")
    row = batch_samples(2, 4, len(Dataset(dataset)) - 5, seed=0)[0]
    shard = shard_paths(poisoned)[row // 16]
    stored = load_file(shard)
    stored["top_log_probs"][row % 16, 3] = np.nan
    save_file(stored, shard)
    with pytest.raises(LaneError, match="not finite at step 3"):
        run_lane("qad.train", {"output": tmp_path}, model=quantized, data=poisoned, steps=8, checkpoint_seconds=0)
    assert all(np.isfinite(array).all() for array in load_file(tmp_path / "unfinished/checkpoint.safetensors").values())


def test_the_wrong_kind_of_input_is_named(run_lane, imported, quantized, dataset):
    with pytest.raises(LaneError, match="no integer layers"):
        run_lane("qad.train", model=imported, data=dataset)
    with pytest.raises(LaneError, match=r"output of a qad\.dataset step"):
        run_lane("qad.train", model=quantized, data=imported)
    with pytest.raises(LaneError, match=r"output of a yaqa\.calibrate step"):
        run_lane("quantize", model=imported, sketch=dataset)


def test_a_change_of_scale_below_the_stored_precision_survives_on_average():
    scales = np.full(100_000, 1.001, np.float32)
    dither = np.random.default_rng(0).integers(2**16, size=scales.shape, dtype=np.uint32)
    stored = np.asarray(storable_scales(scales, Frozen(scales, dither, Signs(None, None), Grid())))
    assert set(stored.tolist()) == {1.0, 1 + 2**-7}
    assert stored.mean(dtype=np.float64) == pytest.approx(1.001, abs=5e-5)
