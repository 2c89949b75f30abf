"""What is refused about a model when a run is planned, and what is read although it looks odd."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from launcher.lane import LaneError
from launcher.plugins import load_lane
from launcher_jobs.inputs.suitability import architecture_of
from launcher_jobs.model.layers import embedding_layers, stored_weights
from launcher_jobs.model.loading import load_model

TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def configure(folder, without=(), **keys):
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def plan(name, earlier=None, **given):
    lane = load_lane(name)
    settings = lane.prepare(lane.settings(**given))
    lane.require(settings)
    lane.check(settings, (earlier or {}).get)
    return settings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized.*`quantization_config`"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "already quantized.*`quantization`"),
        ({"hidden_act": "relu"}, "`hidden_act`"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"is_causal": False}, "`is_causal`"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral.*rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3_next", "norm_topk_prob": False}, "`norm_topk_prob`"),
        ({"model_type": "lfm2", "conv_bias": True}, "`conv_bias`"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight.*`tie_word_embeddings`"),
        ({"attention_bias": True}, "lacks .*k_proj.bias and 7 more.*`attention_bias`"),
        ({"num_hidden_layers": 1}, "has model.layers.1.*`num_hidden_layers`"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"vocab_size": 400}, r"\(384, 64\).*\(400, 64\).*`vocab_size`"),
        ({"num_key_value_heads": 4}, "k_proj.*`num_key_value_heads`"),
    ],
)
def test_a_config_is_refused_by_its_key(folder, keys, message):
    configure(folder, **keys)
    with pytest.raises(LaneError, match=message) as refusal:
        plan("model.import", model=folder)
    assert refusal.value.key == "model"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"score.weight": np.ones((2, 64), np.float32)}, "has score.weight, which the model would not use"),
        ({NORM: np.ones(64, np.int8)}, "already quantized: model.norm.weight"),
        ({"norm.weight": np.ones(64, np.float32)}, "one tensor twice"),
    ],
)
def test_a_tensor_is_refused_by_its_name(folder, more, message):
    edit_tensors(folder, lambda tensors: tensors | more)
    with pytest.raises(LaneError, match=message):
        plan("model.import", model=folder)


def test_missing_keys_take_the_defaults_of_transformers(folder):
    complete = architecture_of(folder)
    configure(folder, without=("mlp_bias", "attention_bias", "rope_theta", "rope_scaling", "hidden_act", "torch_dtype"))
    assert architecture_of(folder) == complete


def test_sequences_stop_where_the_frequencies_would_change(folder, texts, tmp_path):
    configure(folder, max_position_embeddings=32, rope_scaling={"type": "dynamic", "factor": 2.0})
    earlier = {tmp_path / "imported": plan("model.import", model=folder)}
    given = {"model": tmp_path / "imported", "data": texts / "train.txt", "samples": 2}
    plan("yaqa.calibrate", earlier, **given, tokens=32)
    with pytest.raises(LaneError, match=r"rope_scaling.*at most 32"):
        plan("yaqa.calibrate", earlier, **given, tokens=33)


def test_the_index_says_which_files_are_the_checkpoint(folder, capsys):
    tensors = load_file((folder / "model.safetensors").rename(folder / "part.safetensors"))
    save_file({TABLE: 2 * tensors[TABLE]}, folder / "a-stale.safetensors")
    with pytest.raises(LaneError, match=r"in both a-stale\.safetensors and part\.safetensors"):
        plan("model.import", model=folder)
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    plan("model.import", model=folder)
    (table,) = embedding_layers(load_model(folder).decoder).values()
    np.testing.assert_array_equal(stored_weights(table), tensors[TABLE])
    assert "a-stale.safetensors is not read" in capsys.readouterr().err


@pytest.mark.parametrize(("factor", "matrices"), [(1, 1), (2, 2)])
def test_a_stored_head_is_tied_only_if_it_is_the_table(folder, factor, matrices):
    edit_tensors(folder, lambda tensors: tensors | {HEAD: factor * tensors[TABLE]})
    found = [stored_weights(each) for each in embedding_layers(load_model(folder).decoder).values()]
    assert len(found) == matrices
    np.testing.assert_array_equal(found[-1], factor * found[0])


def test_a_model_that_was_saved_without_its_head_and_with_its_frequencies(folder, capsys):
    frequencies = {"layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    edit_tensors(folder, lambda tensors: {name.removeprefix("model."): tensors[name] for name in tensors} | frequencies)
    assert load_model(folder).decoder.vocab_size == 384
    assert "inv_freq are left out" in capsys.readouterr().err


@pytest.mark.parametrize("lane", ["quantize", "yaqa.calibrate"])
def test_a_quantized_model_is_not_quantized_again(lane, run_lane, folder, texts, tmp_path):
    given = {} if lane == "quantize" else {"data": texts / "train.txt", "samples": 2, "tokens": 32}
    earlier = {tmp_path / "rounded": plan("quantize", model=folder)}
    earlier[tmp_path / "copied"] = plan("model.import", earlier, model=tmp_path / "rounded")
    for source in (*earlier, run_lane("quantize", model=folder)[0]):
        with pytest.raises(LaneError, match="already quantized"):
            plan(lane, earlier, model=source, **given)
