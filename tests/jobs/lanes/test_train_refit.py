import signal
from unittest import mock

import jax
import pytest
from random_model import TINY, write_random_model
from stock import arrays, weights

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.distill import solving
from launcher_jobs.distill.regression import fit_matrix
from launcher_jobs.lanes.quantize.settings import LayerOverride


@pytest.fixture(scope="module")
def settings(imported, sketch, quantized, run_lane, texts):
    sizes = {"samples": 94, "tokens": 32, "batch_size": 16}
    data, _ = run_lane("qad.dataset", model=imported, data=texts / "train.txt", **sizes)
    return {"model": quantized, "original": imported, "sketch": sketch, "data": data, "steps": 0}


@pytest.fixture(scope="module")
def refitted(run_lane, settings):
    return run_lane("qad.train", **settings)


def test_refitting_beats_rounding_again_on_the_same_rows(run_lane, imported, texts, quantized, settings, refitted):
    def unchanged(original, *arguments, **options):
        return original, fit_matrix(original, *arguments, **options)[1]

    with mock.patch.object(solving, "fit_matrix", unchanged):
        rounded, _ = run_lane("qad.train", **settings)
    folder, metrics = refitted
    assert metrics["validation_kl"] == metrics["refit_kl"] < metrics["start_kl"] and "train_kl" not in metrics
    assert (metrics["refit_tokens"], metrics["tokens"]) == (84 * 32, 0)
    before, control, after = (
        run_lane("eval", model=each, original=imported, data=texts / "test.txt", tokens=32)[1]["kl"]
        for each in (quantized, rounded, folder)
    )
    assert after < 0.9 * min(before, control)


@pytest.mark.parametrize(("label", "stop"), [("refitting", 2), ("training", 3)])
def test_a_resumed_run_refits_no_matrix_twice_and_ends_alike(run_lane, settings, tmp_path, label, stop):
    settings = settings | {"steps": 4, "checkpoint_seconds": 0, "refit_samples": 64}
    undisturbed, metrics = run_lane("qad.train", **settings)
    calls = []

    def interrupt(*call):
        calls.append(call[0])
        if calls.count(label) > stop:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(solving, "fit_matrix", wraps=fit_matrix) as fitting:
        with pytest.raises(SystemExit):
            run_lane("qad.train", {"output": tmp_path, "progress": interrupt}, **settings)
        # Told to stop as the third half begins, it finishes that one.
        assert fitting.call_count == (6 if label == "refitting" else 4 * TINY["layers"])
        assert run_lane("qad.train", {"output": tmp_path}, **settings)[1] == metrics
    assert fitting.call_count == 4 * TINY["layers"] and metrics["refit_kl"] < metrics["start_kl"]
    assert weights(tmp_path) == weights(undisturbed) and not (tmp_path / "unfinished").exists()


def test_a_refit_that_is_worse_is_dropped(run_lane, settings, refitted):
    warnings = []
    again = settings | {"model": refitted[0], "refit_samples": 1}
    folder, metrics = run_lane("qad.train", {"warn": warnings.append}, **again)
    assert metrics["refit_kl"] > metrics["start_kl"] == metrics["validation_kl"] == refitted[1]["refit_kl"]
    assert weights(folder) == weights(refitted[0]) and "refitting did not beat" in warnings[0]


def test_formats_are_kept_with_no_sketch_and_a_hugging_face_teacher(run_lane, imported, tiny_folder, settings):
    layers = LayerOverride(match="*", bits=16), LayerOverride(match="*.down_projection", bits=4, hadamard=False)
    mixed, _ = run_lane("quantize", model=imported, layers=layers)
    settings = settings | {"model": mixed, "sketch": None, "original": tiny_folder}
    folder, metrics = run_lane("qad.train", **settings)
    rehearsal = MeasuringRehearsal(
        Context(output=folder), jax.devices, lambda _: None, compiles=False, has_devices=False
    )
    lane = load_lane("qad.train")
    lane.rehearse(lane.settings(**settings), rehearsal)
    assert rehearsal.flops
    before, after = arrays(mixed), arrays(folder)
    assert {name: each.shape for name, each in before.items()} == {name: each.shape for name, each in after.items()}
    changed = [name for name in before if (before[name] != after[name]).any()]
    assert changed and all("down_projection" in name for name in changed) and metrics["refit_kl"] < metrics["start_kl"]


def test_bad_settings_name_their_key(run_lane, settings, quantized, tmp_path):
    other = write_random_model(tmp_path / "other", **TINY | {"layers": 1})
    for change, key, message in [
        ({"original": None}, "sketch", "needs the unquantized model"),
        ({"original": None, "sketch": None}, "steps", "needs the unquantized model"),
        ({"original": other}, "original", "other layers"),
        ({"sketch": quantized}, "sketch", "holds no sketch"),
    ]:
        with pytest.raises(LaneError, match=message) as raised:
            run_lane("qad.train", **settings | change)
        assert raised.value.key == key
