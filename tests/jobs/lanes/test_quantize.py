"""The `quantize` lane: methods, formats by layer, the embedding, a size to meet, and resuming."""

import signal
from unittest import mock

import jax
import numpy as np
import pytest
from lalamo.preconditioner import PreconditionerDict
from random_model import TINY, write_random_model
from stock import arrays, stock_kl, weights
from workspaces import CONFIGS

from launcher.lane import LaneError
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.model.layers import layer_name, linear_layers
from launcher_jobs.model.loading import load_model
from launcher_jobs.quant import batching
from launcher_jobs.quant.packing import format_of, is_integer_matrix


@pytest.fixture(scope="module")
def kl(run_lane, imported, texts):
    def score(output, original=imported):
        return run_lane("eval", model=output, original=original, data=texts / "test.txt", tokens=32)[1]["kl"]

    return score


def grids(output):
    formats = {
        layer_name(path): format_of(matrix) if is_integer_matrix(matrix) else None
        for path, matrix in linear_layers(load_model(output).decoder).items()
    }
    return {name: each and (each.bits, each.group_size, each.symmetric) for name, each in formats.items()}


def test_each_method_beats_the_simpler_one(run_lane, imported, sketch, quantized, texts, kl):
    sizes = {"model": imported, "data": texts / "train.txt", "samples": 32, "tokens": 32}
    inputs, a = (run_lane("yaqa.calibrate", **sizes, sketch=kind)[0] for kind in ("ldlq", "a"))
    ldlq, metrics = run_lane("quantize", model=imported, sketch=inputs)
    nearest, by_a = (kl(run_lane("quantize", model=imported, sketch=given)[0]) for given in (None, a))
    assert metrics["method"] == "ldlq" and nearest > kl(ldlq) > max(by_a, kl(quantized))
    with pytest.raises(LaneError, match="needs gradients"):
        run_lane("quantize", model=imported, sketch=inputs, method="yaqa")


def test_formats_by_pattern(run_lane, imported):
    choices = (
        LayerOverride(match="*.down_projection", bits=8),
        LayerOverride(match="layers.[1-9].mlp.down*", group_size=128, symmetric=False),
        LayerOverride(match="layers.0.mixer.*", bits=16),
    )
    output, metrics = run_lane("quantize", model=imported, group_size=64, layers=choices)
    assert list(grids(output).values()) == [
        None,
        None,
        (4, 64, False),
        (8, 64, True),
        *[(4, 64, False)] * 3,
        (8, 128, False),
    ]
    assert (metrics["layers"], metrics["uzu"]) == (6, "no")
    with pytest.raises(LaneError, match=r"layers\.1\.mlp\.down_projection has zero points at 8 bits"):
        run_lane("quantize", model=imported, layers=choices, for_uzu=True)
    with pytest.raises(LaneError, match=r"'query' matches no layer\. This model has layers\.N\.mixer\.qkvg_projection"):
        run_lane("quantize", model=imported, layers=(LayerOverride(match="query", bits=8),))


@pytest.mark.parametrize("tied", [True, False])
def test_a_quantized_embedding_is_stored_once_and_lalamo_runs_it(run_lane, model, texts, tmp_path, kl, tied):
    original, _ = run_lane("model.import", model=write_random_model(tmp_path / "hf", **TINY, tied=tied))
    sketch, _ = run_lane(
        "yaqa.calibrate", model=original, data=texts / "train.txt", samples=32, tokens=32, sketch="ldlq"
    )
    alone = {"model": original, "layers": (LayerOverride(match="*", bits=16),)}
    eight, four = (run_lane("quantize", **alone, embedding_bits=bits)[0] for bits in (8, 4))
    shaped, _ = run_lane("quantize", **alone, embedding_bits=4, sketch=sketch)
    tables = [array.shape for name, array in arrays(shaped).items() if "embedding" in name and name.endswith("weights")]
    assert tables == [(384, 32)] * (1 if tied else 2)
    assert 0 < 50 * kl(eight, original) < kl(shaped, original) < kl(four, original)
    tokens = np.reshape(model.token_codec.encode_text((texts / "test.txt").read_text())[:1024], (32, 32))
    assert stock_kl(original, shaped, tokens) == pytest.approx(kl(shaped, original), rel=1e-3)


def test_a_size_is_met_and_spent_on_the_layers_that_matter(run_lane, imported, sketch, tmp_path, kl):
    settings = {"model": imported, "sketch": sketch, "method": "rtn"}
    scores = []
    for size in (0.11, 0.125, 0.14):
        output, metrics = run_lane("quantize", **settings, size_mib=size)
        assert 0.92 * size < metrics["size_mib"] <= size
        scores.append(kl(output))
    assert scores == sorted(scores, reverse=True)
    with pytest.raises(LaneError, match=r"the smallest model with these settings takes 0\.11 MiB"):
        run_lane("quantize", **settings, size_mib=0.05)

    for favoured in "01":
        stored = PreconditionerDict.restore(sketch / "sketch")
        for path in [path for path in stored if f"[{favoured}]" in path]:
            stored[path] = jax.tree.map(lambda side: 1e4 * side, stored[path])
        stored.save(tmp_path / favoured / "sketch")
        pinned = (LayerOverride(match="*.out_projection", bits=4),)
        output, _ = run_lane("quantize", **settings | {"sketch": tmp_path / favoured}, size_mib=0.12, layers=pinned)
        wide = [name for name, grid in grids(output).items() if grid[0] == 8]
        assert {name.split(".")[1] for name in wide} == {favoured} and not any("out_proj" in name for name in wide)


def test_batches_go_to_every_device_and_a_later_attempt_skips_the_finished(
    run_lane, imported, sketch, quantized, tmp_path
):
    devices, real = [], batching.round_on_device

    def failing(matrices, *arguments):
        if "layers.1.mixer" in matrices[0].name:
            raise MemoryError
        devices.extend(jax.numpy.zeros(1).devices())
        return real(matrices, *arguments)

    with mock.patch.object(batching, "round_on_device", failing), pytest.raises(MemoryError):
        run_lane("quantize", {"output": tmp_path}, model=imported, sketch=sketch)
    assert set(devices) == set(jax.devices())
    with mock.patch.object(batching, "round_on_device", side_effect=real) as calls:
        run_lane("quantize", {"output": tmp_path}, model=imported, sketch=sketch)
    assert calls.call_count == 8 - len(devices) and weights(tmp_path) == weights(quantized)
    assert not (tmp_path / "unfinished").exists()


def test_told_to_stop_it_keeps_the_batches_under_way(run_lane, imported, sketch, quantized, tmp_path):
    context = {"output": tmp_path, "progress": lambda _, done, __: done and signal.raise_signal(signal.SIGTERM)}
    with mock.patch.object(batching, "round_on_device", side_effect=batching.round_on_device) as calls:
        with pytest.raises(SystemExit):
            run_lane("quantize", context, model=imported, sketch=sketch)
        assert 0 < len(list((tmp_path / "unfinished").iterdir())) == calls.call_count
        run_lane("quantize", {"output": tmp_path}, model=imported, sketch=sketch)
    assert calls.call_count == 8 and weights(tmp_path) == weights(quantized)


def test_the_sketch_of_another_model_is_refused(run_lane, sketch, tmp_path):
    with pytest.raises(LaneError, match="the sketch of another model"):
        run_lane("quantize", model=write_random_model(tmp_path / "hf", **TINY | {"mlp": 96}), sketch=sketch)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["group_size=128"], "group_size: layers.0.mixer.qkvg_projection has 576 inputs"),
        (["bits=8", "symmetric=false", "for_uzu=true"], "for_uzu: uzu cannot take this model"),
    ],
)
def test_a_format_that_cannot_work_is_refused_before_calibration(workspace, changes, message):
    write_random_model(workspace.path / "wide", **TINY | {"hidden": 576})
    changes = [f"steps.quantize.with.{change}" for change in changes]
    assert message in workspace.launch("run", CONFIGS / "yaqa.yaml", "vars.model=wide", *changes, status=2).stderr
    assert not list(workspace.path.glob(".launch/runs/*"))
