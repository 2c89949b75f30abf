"""What `quantize` says of a model's fitness for uzu, when it is planned and when it runs."""

import json

import ml_dtypes
import pytest
from random_model import TINY, write_random_model
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from launcher.lane import LaneError
from launcher.plugins import load_lane
from launcher_jobs.lanes.quantize import uzu
from launcher_jobs.lanes.quantize.settings import LayerOverride


def model_in(folder, dtype):
    """Its one head has 64 channels."""
    path = write_random_model(folder / "hf", **TINY | {"heads": 1, "groups": 1, "layers": 1}) / "model.safetensors"
    save_file({name: array.astype(dtype) for name, array in load_file(path).items()}, path)
    return path.parent


def plan(**given):
    lane = load_lane("quantize")
    lane.check(lane.prepare(lane.settings(**given, for_uzu=True)), lambda path: None)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_tensor_that_stays_in_another_dtype_is_refused(run_lane, tmp_path, dtype):
    model = model_in(tmp_path, dtype)
    for attempt in (plan, lambda **given: run_lane("quantize", **given, for_uzu=True)):
        with pytest.raises(LaneError, match=rf"embedding\.embedding stays {dtype}, .* set `embedding_bits: 8`"):
            attempt(model=model)
        with pytest.raises(LaneError, match=rf"layers\.0\.mlp\.up_projection stays {dtype}"):
            attempt(model=model, embedding_bits=8, layers=(LayerOverride(match="*.up_projection", bits=16),))
    assert run_lane("quantize", model=model)[1]["uzu"] == "no"

    plan(model=model, embedding_bits=8)
    output, metrics = run_lane("quantize", model=model, embedding_bits=8, for_uzu=True)
    with safe_open(output / "model/model.safetensors", "numpy") as file:
        floats = {("norm" in name, file.get_slice(name).get_dtype()) for name in file.keys()}  # noqa: SIM118
    assert floats == {(True, "F32"), (False, "BF16"), (False, "U8"), (False, "I32")}
    assert metrics["uzu"] == "needs format 0.17.0"


def test_the_format_is_warned_of_and_is_not_the_one_that_uzu_reads(run_lane, tmp_path, capsys):
    output, metrics = run_lane("quantize", model=model_in(tmp_path, ml_dtypes.bfloat16), for_uzu=True)
    assert metrics["uzu"] == "needs format 0.17.0" and "uzu 0.5.19 reads that of 0.15.0" in "".join(capsys.readouterr())
    config = json.loads((output / "model/config.json").read_text())
    assert (
        "qkv_projection_config"
        not in config["decoder_config"]["transformer_config"]["layer_configs"][0]["mixer_config"]
    )


def test_a_head_size_with_no_kernel_is_refused_when_planned(tiny_folder):
    with pytest.raises(LaneError, match=r"layers\.0 has attention heads of size 16"):
        plan(model=tiny_folder)


def test_delta_nets_experts_and_biases():
    experts = {"type": "MixtureOfExpertsConfig", "num_shared_experts": 0, "gate_config": None}
    experts |= {"router_has_biases": True, "expert_config": {"has_up_biases": True, "has_down_biases": True}}
    experts |= {"num_routed_experts": 32, "num_active_routed_experts": 4}
    mixer = {"type": "DeltaNetConfig", "head_dim": 128, "value_head_dim": 128}

    def problems(mixer=mixer, dtypes=(), **changes):
        return " ".join(uzu.problems({}, [{"mixer_config": mixer, "mlp_config": experts | changes}], dict(dtypes)))

    assert problems() == ""
    assert "DeltaNet heads of size 64" in problems(mixer | {"value_head_dim": 64})
    assert "shared experts" in problems(num_shared_experts=1)
    assert "no biases" in problems(router_has_biases=False)
    assert "more experts" in problems(num_routed_experts=513)
    assert "biases stays float16" in problems(dtypes={"layers.0.mixer.qkvg_projection.biases": "float16"})
