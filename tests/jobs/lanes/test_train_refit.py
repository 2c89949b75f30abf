import signal
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from compiling import compilations
from random_model import TINY, write_random_model
from stock import arrays, weights

from launcher.child.compiling_ahead import CompilerPool
from launcher.child.ladder import LadderSearch
from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.distill import solving
from launcher_jobs.distill.regression import fit_matrix
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.runtime import spill
from launcher_jobs.runtime.mesh import on_host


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


def needs(settings, **context):
    rehearsal = MeasuringRehearsal(
        Context(output=settings["data"], **context), jax.devices, lambda _: None, compiles=False, has_devices=False
    )
    lane = load_lane("qad.train")
    lane.rehearse(lane.settings(**settings), rehearsal)
    return rehearsal


def test_hidden_states_that_fit_never_leave_the_devices(run_lane, settings, refitted, capsys):
    with mock.patch.object(spill, "to_host", side_effect=AssertionError("spilled")):
        folder, metrics = run_lane("qad.train", {"memory_bytes": 2**30}, **settings)
        with pytest.raises(AssertionError, match="spilled"):
            run_lane("qad.train", {"memory_bytes": 2**21}, **settings)
    assert metrics == refitted[1] and weights(folder) == weights(refitted[0])
    log = capsys.readouterr().out
    assert "solving mlp.down_projection" in log and "time by stage: opening" in log


def test_hidden_states_count_on_the_devices_or_on_disk(settings):
    # A microbatch of 4 splits the 84 + 10 sequences into 21 + 3 batches.
    states = 24 * 4 * 32 * TINY["hidden"] * 4
    kept, spilled = (needs(settings, memory_bytes=size) for size in (2**30, 2**21))
    assert kept.disk_bytes < states < 3 * states < spilled.disk_bytes < 4 * states
    assert kept.peak_bytes > spilled.peak_bytes + states


def test_the_disk_that_is_asked_for_holds_two_checkpoints(run_lane, settings, tmp_path):
    settings, sizes = settings | {"steps": 2, "checkpoint_seconds": 0, "refit_samples": 4}, {}

    def measure(*_):
        sizes.update({file.name: file.stat().st_size for file in tmp_path.glob("unfinished/*.safetensors")})

    run_lane("qad.train", {"output": tmp_path, "progress": measure}, **settings)
    # The files' headers, which a rehearsal leaves out, are a few percent of so small a model.
    assert needs(settings).disk_bytes == pytest.approx(sum(sizes.values()) + sizes["checkpoint.safetensors"], rel=0.05)


def test_a_student_of_yaqa_quantize_is_refitted_with_the_blocks_of_its_sketch(run_lane, imported, texts, settings):
    sizes = {"data": texts / "train.txt", "samples": 32, "tokens": 32}
    student, _ = run_lane("yaqa.quantize", model=imported, **sizes, output_block=128, keep_sketch=True)
    settings = settings | {"model": student, "sketch": student}
    with mock.patch.object(solving, "fit_matrix", wraps=fit_matrix) as fitting:
        _, metrics = run_lane("qad.train", **settings)
    assert (2, 128 * 129 // 2) in {call.args[3].output.shape for call in fitting.call_args_list}
    assert metrics["refit_kl"] < 0.9 * metrics["start_kl"] and needs(settings).flops


def test_a_step_that_keeps_no_sketch_is_refused_before_the_run(imported, texts, tmp_path):
    maker = load_lane("yaqa.quantize").settings(model=imported, data=texts / "train.txt")
    lane, student = load_lane("qad.train"), tmp_path / "student"
    settings = lane.settings(model=student, sketch=student, original=imported, data=tmp_path / "data")
    with pytest.raises(LaneError, match="keep_sketch: true"):
        lane.check(settings, {student: maker}.get)
    lane.check(settings, {student: replace(maker, keep_sketch=True)}.get)


def test_the_run_compiles_nothing_that_its_rehearsal_did_not(run_lane, model, sketch, texts, tmp_path, monkeypatch):
    one = jax.devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda **_: one)
    monkeypatch.setattr(jax, "devices", lambda *_: one)
    # A rehearsal takes the weights to be stored in the dtype of the activations.
    with on_host():
        replace(model, decoder=model.decoder.astype(jnp.float32)).save(original := tmp_path / "float32")
    with jax.set_mesh(None):
        # No other test has these shapes or this format, so none has compiled these programs.
        student, _ = run_lane("quantize", model=original, symmetric=True, group_size=64, embedding_bits=8)
        data, _ = run_lane("qad.dataset", model=original, data=texts / "train.txt", samples=20, tokens=19)
        given = {"model": student, "original": original, "sketch": sketch, "data": data, "steps": 2, "candidates": 1}
        given["hidden_weight"] = 3
        lane, pool, context = load_lane("qad.train"), CompilerPool(), Context(output=tmp_path, memory_bytes=2**30)
        settings = lane.prepare(lane.settings(**given))
        search = LadderSearch(lane=lane, settings=settings, context=context, devices=jax.devices, pool=pool)
        with compilations() as ahead:
            pool.rehearse_in_background(lambda: search.start_compiling({}))
            pool.close(finishes=True)
        with compilations() as later:
            run_lane("qad.train", {"memory_bytes": 2**30}, **given)
    assert {"add_moments", "round_batch", "add_gradients", "with_error"} <= set(ahead)
    # JAX compiles `stage` to copy a host value to a device.
    assert [name for name in later if name != "stage"] == []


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
    assert needs(settings).flops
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
