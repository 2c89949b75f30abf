"""Formats of their own for q, k, v, gate and up, from the settings to the file that the engine gets."""

import json
import shutil
from unittest import mock

import gguf
import jax
import numpy as np
import pytest
from families import write_family
from stock import arrays, interrupted_at, stock_kl

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.model.layers import linear_layers, stored_weights
from launcher_jobs.model.loading import load_model, model_grids
from launcher_jobs.quant.parts import take_part

TYPES = {"q_proj": "q3_k", "k_proj": "iq4_nl", "v_proj": "q5_1", "up_proj": "q4_0", "gate_proj": "q6_k"}
GGUF = {"target": "gguf", "layers": tuple(LayerOverride(match=f"*.{name}", type=type) for name, type in TYPES.items())}
TEXT = {"samples": 48, "tokens": 32, "batch_size": 16}


@pytest.fixture(scope="module")
def original(run_lane, tmp_path_factory):
    return run_lane("model.import", model=write_family(tmp_path_factory.mktemp("parts") / "qwen2", "qwen2"))[0]


@pytest.fixture(scope="module")
def rounded(run_lane, original, texts):
    text = {"data": texts / "train.txt", **TEXT}
    context = {"warn": pytest.fail}
    return run_lane("yaqa.quantize", context, model=original, **text, **GGUF, output_block=256, keep_sketch=True)[0]


@pytest.fixture(scope="module")
def teaching(run_lane, original, texts):
    return run_lane("qad.dataset", model=original, data=texts / "train.txt", **TEXT)[0]


@pytest.fixture(scope="module")
def score(run_lane, original, texts):
    return lambda model: run_lane("eval", model=model, original=original, data=texts / "test.txt", tokens=32)[1]


def listing(output):
    return json.loads((output / "layers.json").read_text())


def assert_exported_with_own_types(run_lane, model):
    output, metrics = run_lane("export", model=model)
    tensors = {each.name: each for each in gguf.GGUFReader(output / "model.gguf").tensors}
    qkv, _, up, _ = map(stored_weights, linear_layers(load_model(model).decoder).values())
    parts = [tensors[f"blk.0.{name}.weight"] for name in ("attn_q", "attn_k", "attn_v", "ffn_up", "ffn_gate")]
    assert [each.tensor_type.name.lower() for each in parts] == list(TYPES.values())
    values = np.concatenate([gguf.dequantize(each.data, each.tensor_type) for each in parts])
    np.testing.assert_allclose(values, np.concatenate([qkv, up]), rtol=0, atol=2e-7)
    matrices = [each for name, each in tensors.items() if name.startswith("blk.") and len(each.shape) == 2]
    bits = 8 * sum(each.n_bytes for each in matrices) / sum(each.n_elements for each in matrices)
    assert metrics["bits_per_weight"] == pytest.approx(bits)


def test_each_part_is_rounded_listed_and_exported_in_its_own_format(run_lane, original, rounded, score):
    entries = listing(rounded)
    assert {name.rpartition(".")[2]: entry["type"] for name, entry in entries.items()}.items() > TYPES.items()
    stored = sum(array.nbytes for name, array in arrays(rounded).items() if "projection.weights" in name)
    assert sum(entry["bytes"] for entry in entries.values()) == stored
    assert_exported_with_own_types(run_lane, rounded)

    kl = score(rounded)["kl"]
    assert kl < 0.5 * score(run_lane("quantize", model=original, **GGUF)[0])["kl"]
    assert entries["layers.0.mlp.up_proj"]["predicted_kl"] > 4 * entries["layers.0.mlp.gate_proj"]["predicted_kl"] > 0


def test_parts_are_refitted_trained_and_resumed_on_their_own_grids(run_lane, original, rounded, teaching, texts, score):
    settings = {"model": rounded, "data": teaching, "original": original, "sketch": rounded, "candidates": 4}
    settings |= {"steps": 12, "norm_learning_rate": 0.001, "checkpoint_seconds": 0}
    trained, metrics = run_lane("qad.train", **settings)
    assert metrics["validation_kl"] < metrics["refit_kl"] < metrics["start_kl"]
    assert model_grids(trained) == model_grids(rounded)
    assert_exported_with_own_types(run_lane, trained)
    ids = load_model(original).token_codec.encode_text((texts / "test.txt").read_text())
    assert stock_kl(original, trained, np.reshape(ids[:1024], (32, 32))) == pytest.approx(
        score(trained)["kl"], rel=0.02
    )

    (output := trained.with_name("resumed")).mkdir()
    with pytest.raises(SystemExit):
        run_lane("qad.train", {"output": output, "progress": interrupted_at(8, "training")}, **settings)
    assert run_lane("qad.train", {"output": output}, **settings)[1] == metrics
    assert_exported_with_own_types(run_lane, output)


@pytest.mark.parametrize("parallel", ["fsdp", "tensor"])
def test_parts_are_trained_where_the_devices_share_their_rows(run_lane, rounded, teaching, parallel):
    settings = {"model": rounded, "data": teaching, "steps": 2, "validations": 1}
    ours, theirs = (run_lane("qad.train", {"parallel": each}, **settings)[1] for each in (parallel, "replicated"))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_size_is_allotted_by_part_and_beats_the_uniform_format(run_lane, original, rounded, score):
    settings = {"model": original, "sketch": rounded, "target": "mlx", "candidates": 4}
    uniform, same = run_lane("quantize", **settings, bits=3)
    mixed, metrics = run_lane("quantize", **settings, bits_per_weight=same["bits_per_weight"])
    assert 0.97 * same["bits_per_weight"] < metrics["bits_per_weight"] <= same["bits_per_weight"]
    queries, values = (listing(mixed)[f"layers.0.self_attn.{part}_proj"] for part in "qv")
    assert values["true_bytes"] / 128 > queries["true_bytes"] / 256, "a row of v gets more than a row of q"
    assert score(mixed)["kl"] < score(uniform)["kl"]


@pytest.mark.parametrize("name", ["quantize", "yaqa.quantize", "qad.train"])
def test_each_lane_rehearses_the_parts(original, rounded, teaching, texts, tmp_path, name):
    given = {
        "quantize": {"model": original, "sketch": rounded, **GGUF},
        "yaqa.quantize": {"model": original, "data": texts / "train.txt", **TEXT, **GGUF},
        "qad.train": {"model": rounded, "data": teaching, "original": original, "sketch": rounded, "steps": 1},
    }
    lane, context = load_lane(name), Context(output=tmp_path)
    rehearsal = MeasuringRehearsal(context, jax.devices, lambda _: None, compiles=False, has_devices=False)
    with mock.patch.object(take_part, "jitted", wraps=take_part.jitted) as taking:
        lane.rehearse(lane.prepare(lane.settings(**given[name])), rehearsal)
    assert {call.kwargs["part"].module.split(".")[1] for call in taking.method_calls} == set(TYPES)


@pytest.mark.parametrize(
    ("target", "bits", "message"),
    [
        ("mlx", 16, "layers.0.self_attn.v_proj cannot stay unquantized alone"),
        ("compressed-tensors", 8, "for this target has one format"),
    ],
)
def test_what_the_files_cannot_hold_is_refused_when_planning(original, target, bits, message):
    lane, layers = load_lane("quantize"), (LayerOverride(match="*", bits=4), LayerOverride(match="*.v_proj", bits=bits))
    with pytest.raises(LaneError, match=message) as raised:
        lane.check(lane.prepare(lane.settings(model=original, target=target, layers=layers)), lambda _: None)
    assert raised.value.key == "layers"


def test_parts_that_do_not_fill_their_matrix_are_refused(run_lane, rounded, tmp_path):
    file = shutil.copytree(rounded / "model", tmp_path / "model") / "grids.json"
    record = json.loads(file.read_text())
    record["matrices"]["layers.0.mlp.up_projection"]["parts"][-1][0]["stop"] -= 32
    file.write_text(json.dumps(record))
    with pytest.raises(LaneError, match=r"does not match its weights at layers\.0\.mlp\.up_projection"):
        run_lane("export", model=tmp_path / "model")
