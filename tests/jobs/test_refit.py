import signal
from unittest import mock

import jax
import numpy as np
import pytest
from random_model import TINY, write_random_model
from stock import arrays, weights

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher_jobs import train
from launcher_jobs.core import refitter
from launcher_jobs.core.forward import Carry, block_step
from launcher_jobs.core.halves import adds_to_hidden, halves
from launcher_jobs.core.mesh import put_batch
from launcher_jobs.core.model import linear_layers
from launcher_jobs.core.regression import Moments, Seen, empty_moments, fit_step, moments_step
from launcher_jobs.core.sketch import Factors
from launcher_jobs.core.spill import Spill
from launcher_jobs.core.symmetric import from_panels
from launcher_jobs.inputs.formats import Choice

DOWN = (".mlp", ".down_projection", ".weights")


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
        return original, fit_step(original, *arguments, **options)[1]

    with mock.patch.object(refitter, "fit_step", unchanged):
        rounded, _ = run_lane("qad.train", **settings)
    folder, metrics = refitted
    assert metrics["validation_kl"] == metrics["refit_kl"] < metrics["start_kl"] and "train_kl" not in metrics
    assert (metrics["refit_tokens"], metrics["tokens"]) == (84 * 32, 0)
    before, control, after = (
        run_lane("eval", model=each, original=imported, data=texts / "test.txt", tokens=32)[1]["kl"]
        for each in (quantized, rounded, folder)
    )
    assert after < 0.9 * min(before, control)


def test_the_halves_make_the_layer(network):
    block = network.blocks[0]
    hidden = np.random.default_rng(0).standard_normal((2, 8, 64), np.float32)
    carry = Carry(put_batch(network.sharding, hidden, 2), {})
    mixer, mlp = halves(block)
    in_two = block_step(mlp, block_step(mixer, carry, None), None)
    np.testing.assert_allclose(in_two.hidden, block_step(block, carry, None).hidden, atol=1e-5)
    added = [{path[1]: adds_to_hidden(half, path) for path in linear_layers(half.module)} for half in (mixer, mlp)]
    assert [list(each.items()) for each in added] == [
        [(".qkvg_projection", False), (".out_projection", True)],
        [(".up_projection", False), (".down_projection", True)],
    ]


def moments_of(inputs, errors, tokens=1e12):
    return Moments((inputs.T @ inputs,), inputs.T @ errors, np.float32(tokens))


@pytest.mark.parametrize("of_hidden", [True, False])
@pytest.mark.parametrize(("held_out", "kept"), [(1, 1), (0.5, 0.5), (3, 1), (-1, 0)])
def test_a_change_is_kept_as_far_as_held_out_tokens_bear_it_out(of_hidden, held_out, kept):
    random = np.random.default_rng(0).standard_normal
    start, change = random((6, 8), np.float32), random((8, 6 if of_hidden else 8), np.float32)
    first, second = random((2, 100, 8), np.float32)
    moments = moments_of(first, first @ change), moments_of(second, held_out * second @ change)
    fitted, _ = fit_step(start, *moments, Factors(None), of_hidden=of_hidden)
    expected = second @ start.T + kept * (second @ change if of_hidden else second @ change @ start.T)
    np.testing.assert_allclose(second @ fitted.T, expected, atol=1e-3)


def test_a_matrix_that_saw_no_token_stays_as_it_is():
    nothing = moments_of(np.zeros((1, 8), np.float32), np.zeros((1, 8), np.float32), 0)
    fitted, factor = fit_step(np.ones((6, 8), np.float32), nothing, nothing, Factors(None), of_hidden=False)
    assert (np.asarray(fitted) == 1).all() and np.isfinite(factor).all()


def test_padding_and_tokens_that_one_model_routed_elsewhere_count_for_nothing(network):
    teacher, student = np.random.default_rng(0).standard_normal((2, 2, 6, TINY["mlp"]), np.float32)
    teacher[0, 0] = student[0, 1] = 0
    empty = empty_moments(network.blocks[0], path=DOWN, of_hidden=False)
    moments = moments_step(empty, Seen(teacher, None), Seen(student, None), np.int32([6, 0]))
    wanted, given = teacher[0, 2:5], student[0, 2:5]
    weighted = given / np.square(wanted).mean(-1, keepdims=True)
    assert moments.tokens == 3
    np.testing.assert_allclose(from_panels(moments.inputs), weighted.T @ given, atol=1e-4)
    np.testing.assert_allclose(moments.errors, weighted.T @ (wanted - given), atol=1e-4)


def test_a_spill_gives_back_what_it_got_and_leaves_no_file(network, tmp_path):
    trees = [
        {"a": put_batch(network.sharding, np.arange(size * 2).reshape(2, size).astype(dtype), 2), "b": None}
        for size, dtype in ((3, jax.numpy.bfloat16), (5, np.int32), (1, np.float32))
    ]
    spill = Spill(tmp_path)
    for tree in trees:
        spill.append(tree)
    for _ in range(2):
        assert [(each["a"].tolist(), jax.typeof(each["a"])) for each in spill] == [
            (each["a"].tolist(), jax.typeof(each["a"])) for each in trees
        ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("label", "stop"), [("refitting", 2), ("training", 3)])
def test_a_resumed_run_refits_no_matrix_twice_and_ends_alike(run_lane, settings, tmp_path, label, stop):
    settings = settings | {"steps": 4, "checkpoint_seconds": 0, "refit_samples": 64}
    undisturbed, metrics = run_lane("qad.train", **settings)
    calls = []

    def interrupt(*call):
        calls.append(call[0])
        if calls.count(label) > stop:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(refitter, "fit_step", wraps=fit_step) as fitting:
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
    layers = Choice(match="*", bits=16), Choice(match="*.down_projection", bits=4, hadamard=False)
    mixed, _ = run_lane("quantize", model=imported, layers=layers)
    settings = settings | {"model": mixed, "sketch": None, "original": tiny_folder}
    folder, metrics = run_lane("qad.train", **settings)
    rehearsal = MeasuringRehearsal(
        Context(output=folder), jax.devices, lambda _: None, compiles=False, has_devices=False
    )
    train.rehearse(train.Settings(**settings), rehearsal)
    assert rehearsal.flops
    before, after = arrays(mixed), arrays(folder)
    assert {name: each.shape for name, each in before.items()} == {name: each.shape for name, each in after.items()}
    changed = [name for name in before if (before[name] != after[name]).any()]
    assert changed and all("down_projection" in name for name in changed) and metrics["refit_kl"] < metrics["start_kl"]


def test_bad_settings_name_their_key(run_lane, settings, quantized, tmp_path):
    other = write_random_model(tmp_path / "other", **TINY | {"layers": 1})
    for change, key, message in [
        ({"original": None}, "sketch", "needs the teacher"),
        ({"original": None, "sketch": None}, "steps", "needs the teacher"),
        ({"original": other}, "original", "other layers"),
        ({"sketch": quantized}, "sketch", "holds no sketch"),
    ]:
        with pytest.raises(LaneError, match=message) as raised:
            run_lane("qad.train", **settings | change)
        assert raised.value.key == key
