import json
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from launcher.lane import LaneError
from launcher_jobs.core.dataset_store import Dataset, shard_paths
from launcher_jobs.core.distill import storable_scales
from launcher_jobs.core.grid import Grid
from launcher_jobs.core.loss import top_k_kl
from launcher_jobs.core.mesh import device_sharding
from launcher_jobs.core.model import linear_layers, load_model
from launcher_jobs.core.packing import from_lalamo
from launcher_jobs.core.teacher import Targets
from launcher_jobs.core.trainer import Trainer, batch_samples


def weights(output):
    return (output / "model/model.safetensors").read_bytes()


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
    trained, metrics = run_lane(
        "qad.train", model=quantized, data=dataset, steps=1, learning_rate=0.0, scale_learning_rate=0.0
    )
    assert weights(trained) == weights(quantized)
    assert metrics["train_kl"] == pytest.approx(
        run_lane("eval", model=quantized, original=imported, **settings)[1]["kl"], rel=1e-3
    )


@pytest.mark.parametrize(("part", "rates"), [("codes", (0.01, 0.0)), ("scales", (0.0, 0.002))])
def test_weights_and_scales_each_learn(run_lane, imported, texts, dataset, part, rates):
    start, _ = run_lane("quantize", model=imported)
    trained, _ = run_lane(
        "qad.train",
        model=start,
        data=dataset,
        steps=100,
        batch_size=16,
        learning_rate=rates[0],
        scale_learning_rate=rates[1],
    )
    before, after = (
        from_lalamo(next(iter(linear_layers(load_model(each).decoder).values()))).rounded for each in (start, trained)
    )
    assert [name for name in before._fields if (getattr(before, name) != getattr(after, name)).any()] == [part]
    scores = [
        run_lane("eval", model=each, original=imported, data=texts / "test.txt", tokens=32)[1]["kl"]
        for each in (start, trained)
    ]
    assert scores[1] < 0.9 * scores[0]


def test_masters_are_float32(quantized):
    trainer = Trainer(load_model(quantized), device_sharding("replicated"), 0)
    assert {leaf.dtype for leaf in jax.tree.leaves(trainer.state.masters)} == {np.dtype("float32")}


@pytest.mark.parametrize("how", ["told to stop", "killed"])
def test_a_resumed_run_ends_with_the_same_weights(run_lane, quantized, dataset, tmp_path, how):
    settings = {"model": quantized, "data": dataset, "steps": 8, "learning_rate": 0.02}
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
    assert weights(tmp_path) == weights(undisturbed) != weights(quantized)
    assert json.loads((tmp_path / "losses.json").read_text()) == json.loads((undisturbed / "losses.json").read_text())


def test_a_nan_never_reaches_a_checkpoint(run_lane, quantized, dataset, tmp_path):
    poisoned = shutil.copytree(dataset, tmp_path / "data")
    row = batch_samples(2, 4, len(Dataset(dataset)), seed=0)[0]
    shard = shard_paths(poisoned)[row // 16]
    arrays = load_file(shard)
    arrays["top_log_probs"][row % 16, 3] = np.nan
    save_file(arrays, shard)
    with pytest.raises(LaneError, match="not finite at step 3"):
        run_lane("qad.train", {"output": tmp_path}, model=quantized, data=poisoned, steps=8, checkpoint_seconds=0)
    assert all(np.isfinite(array).all() for array in load_file(tmp_path / "checkpoint.safetensors").values())


def test_the_wrong_kind_of_input_is_named(run_lane, imported, quantized, dataset):
    with pytest.raises(LaneError, match="no integer layers"):
        run_lane("qad.train", model=imported, data=dataset)
    with pytest.raises(LaneError, match=r"output of a qad\.dataset step"):
        run_lane("qad.train", model=quantized, data=imported)
    with pytest.raises(LaneError, match=r"output of a yaqa\.calibrate step"):
        run_lane("quantize", model=imported, sketch=dataset)


def test_a_change_of_scale_below_the_stored_precision_survives_on_average():
    scales = np.full(100_000, 1.001, np.float32)
    stored = storable_scales(scales, Grid(), seed=0)
    assert set(stored.tolist()) == {1.0, 1 + 2**-7}
    assert stored.mean(dtype=np.float64) == pytest.approx(1.001, abs=5e-5)
    np.testing.assert_array_equal(storable_scales(scales, Grid(scale_dtype="float32"), seed=0), scales)
