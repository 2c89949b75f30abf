"""What `export` and `target` refuse, and what an export tells of the model and does not tell of its data."""

import json
import shutil
from unittest import mock

import gguf
import numpy as np
import pytest
import tokenizer_folders
import yaml
from families import write_family
from oracle_models import YARN, rope
from safetensors.numpy import load_file
from stock import arrays

from launcher.lane import LaneError
from launcher.plugins import load_lane
from launcher_jobs.export.checks import require_engine
from launcher_jobs.export.description import describe
from launcher_jobs.export.gguf_tokenizer import read_vocabulary
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.model.huggingface import decoder_config
from launcher_jobs.outputs.base_model import BaseModel, base_model


def planned(name, origin=lambda _: None, **given):
    lane = load_lane(name)
    lane.check(settings := lane.prepare(lane.settings(**given)), origin)
    return settings


def card_of(folder):
    _, metadata, text = (folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(metadata), text


@pytest.mark.parametrize(
    ("given", "key", "message"),
    [
        ({"target": "gguf", "hadamard": True}, "hadamard", "cannot undo the rotation"),
        ({"target": "gguf", "bits": 3}, "bits", "set `type` to one of q2_k"),
        ({"target": "gguf", "layers": (LayerOverride(match="*", bits=8),)}, "layers", "go by name"),
        ({"target": "gguf", "layers": (LayerOverride(match="*", bits=16, type="q8_0"),)}, "layers", "has both"),
        ({"target": "gguf", "layers": (LayerOverride(match="q_proj", bits=16), LayerOverride(match="v_proj", type="q4_0"))}, "layers", "cannot stay unquantized alone"),
        ({"target": "gguf", "type": "q4_0", "bits_per_weight": 5}, "type", "already chooses"),
        ({"type": "q4_0"}, "type", "Set `target: gguf`"),
        ({"target": "mlx", "symmetric": True}, "symmetric", "stores an offset"),
        ({"target": "mlx", "for_uzu": True}, "for_uzu", "one engine"),
        ({"target": "mlx", "size_mib": 1}, "size_mib", "set `bits_per_weight`"),
        ({"target": "compressed-tensors", "embedding_bits": 8}, "embedding_bits", "Make it 16"),
        ({"target": "uzu"}, "for_uzu", "uzu cannot take this model"),
    ],
)  # fmt: skip
def test_settings_that_a_target_cannot_follow_are_refused(imported, given, key, message):
    with pytest.raises(LaneError, match=message) as raised:
        planned("quantize", model=imported, **given)
    assert raised.value.key == key


def test_a_type_that_does_not_divide_a_matrix_is_replaced_by_name(run_lane, imported, capsys):
    planned("quantize", model=imported, target="gguf", type="q5_k")
    warnings = []
    output, _ = run_lane("quantize", {"warn": warnings.append}, model=imported, target="gguf", type="q5_k")
    assert {entry["type"] for entry in json.loads((output / "layers.json").read_text()).values()} == {"q5_0"}
    assert len(warnings) == 4 and warnings[3].startswith("layers.N.mlp.down_projection gets q5_0, since q5_k needs")
    assert warnings[3] in capsys.readouterr().err


def test_bits_per_weight_mixes_gguf_types(run_lane, imported, sketch):
    rounded, _ = run_lane("quantize", model=imported, sketch=sketch, method="rtn", target="gguf", bits_per_weight=5.2)
    output, metrics = run_lane("export", model=rounded)
    matrices = [
        each
        for each in gguf.GGUFReader(output / "model.gguf").tensors
        if each.name.startswith("blk") and len(each.shape) == 2
    ]
    bits = 8 * sum(each.n_bytes for each in matrices) / sum(each.n_elements for each in matrices)
    assert 5.1 < bits == metrics["bits_per_weight"] <= 5.2 and len({each.tensor_type for each in matrices}) > 1


def test_a_finished_model_is_not_rounded_again(run_lane, imported, quantized, tmp_path):
    advice = "would round it a second time.* Set `target: mlx` in the step that quantizes it"
    earlier = {tmp_path / "later": planned("quantize", model=imported, target="gguf")}
    for model in (quantized, tmp_path / "later"):
        with pytest.raises(LaneError, match=advice):
            planned("export", earlier.get, model=model, target="mlx")
    # As lalamo itself would have saved it.
    (shutil.copytree(quantized / "model", tmp_path / "bare") / "provenance.json").unlink()
    with pytest.raises(LaneError, match=f"layers.0.mixer.qkvg_projection is rounded to a grid .*{advice}"):
        run_lane("export", model=tmp_path / "bare", target="mlx")
    with pytest.raises(LaneError, match=r"no step has rounded this model for a target\. Name one of lalamo"):
        planned("export", model=imported)


@pytest.mark.parametrize(
    ("model_type", "changes", "target", "message"),
    [
        ("phi3", {"pad_token_id": 0}, "safetensors", "model_type is 'phi3'. Only Llama, Mistral"),
        ("llama", rope("yarn", **YARN, attention_factor=0.8), "safetensors", "a scale of their own"),
        ("llama", {"hidden_act": "gelu"}, "gguf", "activation gelu, which llama.cpp would ignore"),
        ("llama", rope("yarn", **YARN, truncate=False), "mlx", "truncate: false"),
        ("qwen2", {"head_dim": 32}, "gguf", "`head_dim` other than"),
        ("qwen3", {"attention_bias": True}, "mlx", "biases, which mlx-lm would ignore"),
        ("gemma3_text", {"final_logit_softcapping": 3.0}, "mlx", "final_logit_softcapping"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "gguf", "do not repeat"),
    ],
)
def test_a_model_that_an_engine_would_compute_differently_is_refused(tmp_path, model_type, changes, target, message):
    config = decoder_config(write_family(tmp_path / "model", model_type, **changes)).to_json()
    with pytest.raises(LaneError, match=message):
        require_engine(target, describe(config, model_type))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
def test_the_family_of_a_folder_with_no_provenance_is_told_from_its_layers(tmp_path, family):
    config = decoder_config(write_family(tmp_path / "model", family)).to_json()
    assert describe(config, None) == describe(config, family)


def test_a_tokenizer_that_llama_cpp_lacks_is_refused_when_planning(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tokenizer_folders.write_tokenizer(folder, tokenizer_class="PreTrainedTokenizerFast")
    whole = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(whole | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(LaneError, match=r"cannot be written as gguf: llama\.cpp would split text") as raised:
        planned("quantize", model=folder, target="gguf")
    assert raised.value.key == "target" and planned("quantize", model=folder, target="mlx")


def test_merges_that_only_llama_cpp_would_make_are_counted(tmp_path):
    whole = json.loads((write_family(tmp_path / "model", "gemma3_text") / "tokenizer.json").read_text())
    assert read_vocabulary(json.dumps(whole), 512).unlisted_merges == 0
    whole["model"]["merges"] = list({"".join(pair): pair for pair in whole["model"]["merges"]}.values())
    assert read_vocabulary(json.dumps(whole), 512).unlisted_merges > 0


def test_an_export_has_a_card_and_nothing_of_the_data(run_lane, imported, quantized, texts, tmp_path):
    evaluation, scores = run_lane("eval", model=quantized, original=imported, data=texts / "test.txt", tokens=32)
    named = {"base_model": "ada/tiny", "license": "mit"}
    output, _ = run_lane("export", model=quantized, evaluation=evaluation, **named)
    metadata, text = card_of(output / "model")
    assert metadata == named | {
        "library_name": "lalamo",
        "pipeline_tag": "text-generation",
        "base_model_relation": "quantized",
    }
    assert (
        f"| {scores['kl']:.4g} ± " in text and "8 of 4 bits in groups of 32, rotated" in text and "lalamo chat" in text
    )
    files = {path.name: path.read_bytes() for path in (output / "model").iterdir()}
    assert sorted(files) == ["README.md", "config.json", "model.safetensors", "tokenizer.json"]
    for private in (str(tmp_path.parent), "train.txt", "test.txt", "tiny model"):
        assert not any(private.encode() in content for content in files.values())
    assert str(tmp_path.parent) not in card_of(quantized / "model")[1]
    assert all(np.array_equal(array, arrays(output)[name]) for name, array in arrays(quantized).items())
    with pytest.raises(LaneError, match="scores another model"):
        run_lane("export", model=imported, target="gguf", evaluation=evaluation)


def test_the_licence_goes_with_the_model_through_every_step(run_lane, tmp_path):
    imported, _ = run_lane("model.import", model=write_family(tmp_path / "original", "qwen2"))
    warnings = []
    output, _ = run_lane(
        "export", {"warn": warnings.append}, model=run_lane("quantize", model=imported, target="gguf")[0]
    )
    assert card_of(output)[0]["license_name"] == "tiny-licence" and (output / "LICENSE").read_text() == "The terms."
    assert not warnings and sorted(json.loads((output / "export.json").read_text())["files"]) == [
        "LICENSE",
        "README.md",
        "model.gguf",
    ]


@pytest.mark.parametrize(
    ("card", "license"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\nCaf\xe9", {"license": "mit"}),
        (b"---\nlicense:\n- mit\n---\n", {"license": "mit"}),
        (b"# A model\n---\nlicense: mit\n---\n", {}),
        (b"---\nlicense: [\n---\n", {}),
    ],
)
def test_the_licence_is_read_from_a_card_as_people_save_it(tmp_path, card, license):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "README.md").write_bytes(card)
    assert base_model(tmp_path, "ada/tiny") == BaseModel("ada/tiny", "llama", license)


def test_a_large_model_is_written_in_bands_and_shards(run_lane, imported):
    rounded, _ = run_lane("quantize", model=imported, target="compressed-tensors")
    whole = load_file(run_lane("export", model=rounded)[0] / "model/model.safetensors")
    with (
        mock.patch("launcher_jobs.export.shipment._BAND_WEIGHTS", 700),
        mock.patch("launcher_jobs.export.plain_folder._SHARD_BYTES", 30000),
    ):
        folder = run_lane("export", model=rounded)[0] / "model"
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2 and files.keys() == whole.keys()
    assert all(np.array_equal(load_file(folder / file)[name], whole[name]) for name, file in files.items())
