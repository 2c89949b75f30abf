"""Grids that lalamo has no name for, through rounding, the refit, training and evaluation, and a size in bits."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from grids import GRIDS
from stock import arrays, stock_kl

from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.distill.master_weights import Rates
from launcher_jobs.distill.starts import stored_starts
from launcher_jobs.distill.trainer import Trainer
from launcher_jobs.lanes.quantize import layer_formats
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.model.layers import layer_name, linear_layers
from launcher_jobs.model.loading import load_model, model_grids
from launcher_jobs.quant.packing import from_lalamo


@pytest.fixture(scope="module")
def score(run_lane, imported, texts):
    return lambda output: run_lane("eval", model=output, original=imported, data=texts / "test.txt", tokens=32)[1]


@pytest.fixture(scope="module")
def three_bits(run_lane, imported, sketch):
    return run_lane("quantize", model=imported, sketch=sketch, bits=3)


def listing(output):
    return json.loads((output / "layers.json").read_text())


def codes(output):
    matrices = linear_layers(load_model(output).decoder)
    return {layer_name(path): from_lalamo(matrix).rounded.codes for path, matrix in matrices.items()}


def test_three_bits_have_a_true_size_and_a_size_on_disk(run_lane, three_bits, quantized, score):
    output, metrics = three_bits
    assert {int(each.max()) for each in codes(output).values()} == {7}
    weights = sum(each.size for each in codes(output).values())
    assert metrics["bits_per_weight"] == 3 + 19 / 32 and metrics["size_mib"] == score(quantized)["size_mib"]
    assert (metrics["size_mib"] - metrics["true_size_mib"]) * 2**23 == weights * (1 + 1 / 32)
    assert not (quantized / "model/grids.json").exists()

    copied = score(run_lane("model.import", model=output)[0])
    assert (copied["bits_per_weight"], copied["true_size_mib"]) == (
        metrics["bits_per_weight"],
        metrics["true_size_mib"],
    )
    assert 2 < copied["kl"] / score(quantized)["kl"] < 8


def test_a_list_of_grids_of_format_1_is_read(three_bits, tmp_path):
    file = shutil.copytree(three_bits[0] / "model", tmp_path / "model") / "grids.json"
    grid = {"bits": 3, "group_size": 32, "symmetric": False, "hadamard": True, "levels": []}
    file.write_text(json.dumps({"format": 1, "matrices": dict.fromkeys(listing(three_bits[0]), grid)}))
    assert model_grids(tmp_path) == model_grids(three_bits[0])


def test_the_listing_has_each_matrixs_bytes_and_predicts_the_kl(run_lane, imported, three_bits, quantized, score):
    for output in (quantized, three_bits[0]):
        stored = arrays(output)
        for name, entry in listing(output).items():
            assert entry["bytes"] == sum(array.nbytes for key, array in stored.items() if f"{name}." in key)
        predicted = sum(entry["predicted_kl"] for entry in listing(output).values())
        assert 0.5 < predicted / score(output)["kl"] < 2
    nearest, _ = run_lane("quantize", model=imported)
    assert {entry["predicted_kl"] for entry in listing(nearest).values()} == {None}


def test_bits_per_weight_is_met_and_beats_the_uniform_format_of_that_size(run_lane, imported, sketch, score):
    settings = {"model": imported, "method": "rtn"}
    uniform, same = run_lane("quantize", **settings, bits=3)
    mixed, metrics = run_lane("quantize", **settings, sketch=sketch, bits_per_weight=same["bits_per_weight"])
    assert 0.97 * same["bits_per_weight"] < metrics["bits_per_weight"] <= same["bits_per_weight"]
    assert len({entry["bits"] for entry in listing(mixed).values()}) > 1
    assert score(mixed)["kl"] < score(uniform)["kl"]


@pytest.mark.parametrize(
    ("given", "key", "message"),
    [
        ({"bits_per_weight": 2}, "bits_per_weight", r"takes 2\.\d+ bits per weight"),
        ({"bits_per_weight": 3, "layers": (LayerOverride(match="*", bits=16),)}, "bits_per_weight", "takes 16.0 bits"),
        ({"bits_per_weight": 3, "size_mib": 1}, "size_mib", "Remove one of them"),
        ({"bits_per_weight": 3, "bits": 3}, "bits", "already chooses"),
        ({"bits_per_weight": 3, "sketch": None}, "bits_per_weight", "needs a sketch"),
    ],
)
def test_a_size_that_cannot_be_met_is_refused_when_planning(imported, sketch, given, key, message):
    lane = load_lane("quantize")
    with pytest.raises(LaneError, match=message) as raised:
        lane.check(lane.prepare(lane.settings(**{"model": imported, "sketch": sketch} | given)), lambda _: None)
    assert raised.value.key == key


def test_every_kind_of_grid_is_refitted_and_trained_on_its_own_levels(run_lane, imported, model, dataset, texts, score):
    kinds = {"qkvg": "a table", "out_": "float offsets", "up_": "signed 3 bits", "down_": "3 bits"}

    def grid_of(name):
        return next(replace(GRIDS[kind], hadamard=True) for part, kind in kinds.items() if part in name)

    usual = layer_formats.format_options

    def options(settings, name, *shape):
        return usual(settings, name, *shape) if "embedding" in name else [grid_of(name)]

    with mock.patch.object(layer_formats, "format_options", options):
        rounded, _ = run_lane("quantize", model=imported)
    refitted, _ = run_lane("qad.train", model=rounded, original=imported, data=dataset, steps=0, candidates=4)
    rates = {"learning_rate": 0.01, "zero_point_learning_rate": 0.01, "scale_learning_rate": 0.003}
    trained, metrics = run_lane("qad.train", model=rounded, data=dataset, steps=20, checkpoint_seconds=0, **rates)
    assert metrics["validation_kl"] < 0.8 * metrics["start_kl"]
    for output in (refitted, trained):
        assert model_grids(output) == model_grids(rounded) != {}
        assert score(output)["kl"] < 0.8 * score(rounded)["kl"]
        for name, values in codes(output).items():
            assert set(np.unique(values)) <= set(grid_of(name).codes) and (values != codes(rounded)[name]).any()
    tokens = np.reshape(model.token_codec.encode_text((texts / "test.txt").read_text())[:1024], (32, 32))
    # lalamo dequantizes in the dtype of the scales.
    assert stock_kl(imported, trained, tokens) == pytest.approx(score(trained)["kl"], rel=0.02)

    student = load_model(rounded)
    starts = stored_starts(student.decoder, model_grids(rounded))
    trainer = Trainer(student, starts, Context(output=rounded), Rates(0.05, 0.003, 0.05, 0.0003), 4, 0)
    trainer.start(starts)
    untouched = [value for block in trainer.snapshot() for path, value in block.items() if path[-1] == ".weights"]
    by_codes = {packed.packed_codes.tobytes(): packed for packed in untouched}
    for start in starts.values():
        again = by_codes[np.asarray(start.packed.packed_codes).tobytes()]
        assert all(np.array_equal(np.asarray(before), after) for before, after in zip(start.packed, again, strict=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"group_size": 32', '"group_size": 64'), "does not match its weights at layers.0"),
        (('"bits"', '"bots"'), "grids.json is damaged"),
        (('"format": 2', '"format": 3'), "Upgrade launch"),
    ],
)
def test_a_damaged_list_of_grids_is_refused(run_lane, three_bits, dataset, tmp_path, change, message):
    file = shutil.copytree(three_bits[0] / "model", tmp_path / "model") / "grids.json"
    file.write_text(file.read_text().replace(*change))
    with pytest.raises(LaneError, match=message):
        run_lane("qad.train", model=tmp_path / "model", data=dataset)
