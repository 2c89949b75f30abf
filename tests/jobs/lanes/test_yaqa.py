"""`yaqa.quantize`, against `yaqa.calibrate` followed by `quantize`, and the compact forms of a sketch."""

import json

import numpy as np
import pytest
from lalamo.preconditioner import PreconditionerDict
from stock import arrays, assert_close, interrupted_at, stock_kl, weights

from launcher.lane import LaneError
from launcher.plugins import load_lane
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.lanes.yaqa import budget
from launcher_jobs.sketch import fisher
from launcher_jobs.sketch.blocks import split_outputs
from launcher_jobs.sketch.store import load_sketch
from launcher_jobs.sketch.symmetric import from_triangle

UNROUNDED = {"layers": (LayerOverride(match="*", bits=16),), "keep_sketch": True}


@pytest.fixture(scope="module")
def sizes(imported, texts):
    return {"model": imported, "data": texts / "train.txt", "samples": 32, "tokens": 32}


@pytest.fixture(scope="module")
def held_out(model, texts):
    return np.reshape(model.token_codec.encode_text((texts / "test.txt").read_text())[:256], (8, 32))


def test_it_gives_the_model_of_the_two_steps_and_leaves_no_sketch(run_lane, sizes, sketch, quantized):
    output, metrics = run_lane("yaqa.quantize", **sizes)
    assert weights(output) == weights(quantized)
    assert (metrics["method"], metrics["samples"], metrics["tokens"]) == ("yaqa", 32, 1024)
    assert sorted(path.name for path in output.iterdir()) == ["layers.json", "model"]
    np.testing.assert_array_equal(np.load(output / "model/seen.npy"), np.load(sketch / "seen.npy"))
    assert json.loads((output / "model/provenance.json").read_text())["lane"] == "yaqa.quantize"
    with pytest.raises(LaneError, match="keep_sketch: true"):
        run_lane("quantize", model=sizes["model"], sketch=output)


def test_a_kept_sketch_serves_quantize_and_lalamo(run_lane, sizes, sketch):
    output, _ = run_lane("yaqa.quantize", **sizes, keep_sketch=True, embedding_bits=8)
    again, _ = run_lane("quantize", model=sizes["model"], sketch=output, embedding_bits=8)
    assert weights(again) == weights(output)
    assert set(PreconditionerDict.restore(output / "sketch")) == set(PreconditionerDict.restore(sketch / "sketch"))


def test_planning_refuses_a_sketch_that_will_not_be_kept(sizes, tmp_path):
    maker, quantize = load_lane("yaqa.quantize").settings(**sizes), load_lane("quantize")
    with pytest.raises(LaneError, match="keeps no sketch") as caught:
        quantize.check(quantize.settings(model=sizes["model"], sketch=tmp_path / "later"), lambda _: maker)
    assert caught.value.key == "sketch"


@pytest.mark.parametrize("kind", ["balanced", "b", "a", "ldlq"])
def test_recomputed_activations_on_disk_and_streamed_weights_change_nothing(run_lane, sizes, monkeypatch, kind):
    settings = sizes | {"samples": 7, "sketch": kind}
    expected, _ = run_lane("yaqa.calibrate", **settings)
    monkeypatch.setattr(budget, "_DISK_BYTES", 0)
    monkeypatch.setattr(budget, "_LEAST_SPARE_LEVELS", 1)
    output, _ = run_lane("yaqa.quantize", {"memory_bytes": 2**16}, **settings, **UNROUNDED)
    assert_close(load_sketch(output / "sketch"), load_sketch(expected / "sketch"))


def test_a_second_attempt_sketches_only_the_layers_that_are_left(run_lane, sizes, quantized, tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        killed = {"output": tmp_path, "progress": interrupted_at(4, "quantizing")}
        run_lane("yaqa.quantize", killed, **sizes, layers_at_once=1)
    begun, empty_sums = [], fisher.empty_sums
    monkeypatch.setattr(fisher, "empty_sums", lambda block, limits: begun.append(1) or empty_sums(block, limits=limits))
    run_lane("yaqa.quantize", {"output": tmp_path}, **sizes)
    assert len(begun) == 1 and weights(tmp_path) == weights(quantized)


def test_a_compact_sketch_holds_the_diagonal_blocks_and_still_beats_nearest(run_lane, sizes, sketch, held_out):
    output, _ = run_lane("yaqa.quantize", **sizes, keep_sketch=True, output_block=64, precision="bfloat16")
    compact, whole = load_sketch(output / "sketch"), load_sketch(sketch / "sketch")
    path = next(path for path in whole if ".up_projection" in path)
    factor = np.asarray(from_triangle(whole[path].output))
    blocks = split_outputs(np.arange(len(factor)), len(factor) // 64)
    assert len(blocks) > 1 and compact[path].output.dtype.name == "bfloat16"
    for rows, triangle in zip(blocks, compact[path].output, strict=True):
        np.testing.assert_allclose(from_triangle(triangle), factor[np.ix_(rows, rows)], atol=2**-8 * factor.max())
    assert len(PreconditionerDict.restore(output / "sketch")) == len(whole)

    nearest, _ = run_lane("quantize", model=sizes["model"])
    assert arrays(output).keys() == arrays(nearest).keys()
    assert stock_kl(sizes["model"], output, held_out) < 0.8 * stock_kl(sizes["model"], nearest, held_out)
