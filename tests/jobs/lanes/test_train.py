import json
import re
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from stock import arrays, weights

from launcher.lane import LaneError
from launcher_jobs.data.dataset import Dataset, shard_paths
from launcher_jobs.distill.master_weights import Rates
from launcher_jobs.distill.trainer import Trainer, batch_samples
from launcher_jobs.distill.updates import Schedule

STILL = dict.fromkeys(("learning_rate", "scale_learning_rate", "zero_point_learning_rate", "norm_learning_rate"), 0.0)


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
    with mock.patch.object(Trainer, "update", autospec=True, side_effect=Trainer.update) as step:
        run_lane("qad.train", model=quantized, data=dataset, steps=24)
    assert {row for call in step.call_args_list for row in call.args[2]} == set(range(43))


def test_microbatches_change_nothing(run_lane, nearest, dataset):
    whole, split = (
        json.loads((run_lane("qad.train", model=nearest, data=dataset, steps=4, batch_size=10, microbatch_size=size)[0] / "losses.json").read_text())
        for size in (16, 4)
    )  # fmt: skip
    assert split["train_kl"] == pytest.approx(whole["train_kl"], rel=1e-3)


def test_zero_and_constant_groups_train(run_lane, tiny_folder, dataset, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "flat")
    stored = load_file(folder / "model.safetensors")
    stored["model.layers.0.mlp.down_proj.weight"][:2, :32] = [[0], [0.25]]
    save_file(stored, folder / "model.safetensors")
    trained, metrics = run_lane(
        "qad.train", model=run_lane("quantize", model=folder, hadamard=False)[0], data=dataset, steps=8
    )
    assert metrics["best_step"] > 0 and all(np.isfinite(array).all() for array in arrays(trained).values())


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
