"""Settings that would fail only after calibration or training are refused by `plan`."""

import json
import shutil

import pytest
from random_model import TINY, write_random_model
from safetensors.numpy import load_file, save_file
from workspaces import CONFIGS

from launcher.lane import LaneError
from launcher_jobs.inputs.shapes import planned_shapes
from launcher_jobs.lanes.quantize.lane import check
from launcher_jobs.lanes.quantize.layer_names import check_patterns, matches
from launcher_jobs.lanes.quantize.settings import LayerOverride, Settings
from launcher_jobs.lanes.train.settings import Settings as TrainSettings
from launcher_jobs.lanes.train.teacher import check_original
from launcher_jobs.model.layers import embedding_layers, layer_name, linear_layers

NAMES = [f"layers.{index}.{kind}" for index in (1, 11) for kind in ("mixer.qkvg_projection", "mlp.down_projection")]


def no_steps(path):
    return None


@pytest.fixture(scope="module")
def finetuned(tiny_folder, tmp_path_factory):
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("finetuned") / "model")
    weights = {name: -tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_planned_shapes_are_the_models(tiny_folder, imported, model):
    matrices = linear_layers(model.decoder) | embedding_layers(model.decoder)
    for folder in (tiny_folder, imported):
        planned = planned_shapes(folder, no_steps, "model").matrices
        assert planned == {layer_name(path): list(matrix.shape) for path, matrix in matrices.items()}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("quantize.with.layers=[{match: '*.dwn_proj', bits: 8}]", "layers: '*.dwn_proj' matches no layer"),
        ("quantize.with.layers=[{match: lm_head, bits: 8}]", "Set `embedding_bits`"),
        ("quantize.with.size_mib=0.1", "size_mib: the smallest model with these settings takes 0.11 MiB"),
        ("quantize.with.bits=7", "Choose from: 2, 3, 4, 5, 6, 8."),
        ("train.with.original=${output:quantize}", "original: this model is quantized"),
        ("train.with.original=other", "original: the student is made from"),
    ],
)
def test_plan_refuses(workspace, tiny_folder, finetuned, override, message):
    shutil.copytree(finetuned, workspace.path / "other")
    arguments = "plan", CONFIGS / "qad.yaml", f"vars.model={tiny_folder}", f"steps.{override}"
    assert message in workspace.launch(*arguments, status=2).stderr


def test_a_width_that_the_rotation_cannot_take_is_refused(tmp_path):
    folder = write_random_model(tmp_path / "model", **TINY | {"heads": 8, "groups": 1})
    with pytest.raises(LaneError, match="qkvg_projection has 80 outputs"):
        check(Settings(model=folder), no_steps)
    check(Settings(model=folder, layers=(LayerOverride(match="*.[qkv]_proj", hadamard=False),)), no_steps)


@pytest.mark.parametrize(
    "pattern", ["layers.1.*.down_proj", "model.layers.1.mlp.down_proj.weight", "1.mlp.down_proj", "*.1.mlp.*"]
)
def test_hugging_face_names_match(pattern):
    assert [name for name in NAMES if matches(pattern, name)] == ["layers.1.mlp.down_projection"]


def test_a_joined_matrix_has_one_format():
    whole, value = LayerOverride(match="*.self_attn.*", bits=4), LayerOverride(match="v_proj", bits=8)
    assert check_patterns([whole], NAMES) == []
    assert "holds for all" in check_patterns([value], NAMES)[0]
    with pytest.raises(LaneError, match="Give them the same `bits`"):
        check_patterns([whole, value], NAMES)


def test_the_original_of_an_existing_student_is_checked(
    run_lane, tiny_folder, imported, quantized, finetuned, tmp_path
):
    for original in (tiny_folder, imported, shutil.copytree(tiny_folder, tmp_path / "copy")):
        check_original(TrainSettings(model=quantized, data=tmp_path, original=original), no_steps)
    with pytest.raises(LaneError, match="the student is made from"):
        check_original(TrainSettings(model=quantized, data=tmp_path, original=finetuned), no_steps)
    (tmp_path / "rows.jsonl").write_text(2 * (json.dumps({"text": "the old river town"}) + "\n"))
    data, _ = run_lane("qad.dataset", model=imported, data=tmp_path / "rows.jsonl", samples=2, tokens=8)
    with pytest.raises(LaneError, match="embedding table is not the student's"):
        run_lane("qad.train", model=quantized, data=data, original=finetuned, steps=0)
