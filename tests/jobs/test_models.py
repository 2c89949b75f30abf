"""The `model.import` and `eval` lanes."""

import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from lalamo.model_registry import ModelRegistry
from random_model import TEMPLATE, TINY, write_random_model
from stock import stock_log_probs, weights

from launcher.lane import LaneError
from launcher_jobs.core import huggingface
from launcher_jobs.core.mesh import on_host
from launcher_jobs.core.model import load_model


def edited_copy(source, destination, name, change):
    shutil.copytree(source, destination)
    (destination / name).write_text(json.dumps(change(json.loads((source / name).read_text()))))
    return destination


def test_a_lalamo_folder_imports_unchanged_and_keeps_its_history(run_lane, quantized):
    again, _ = run_lane("model.import", model=quantized / "model")
    assert weights(again) == weights(quantized)
    np.testing.assert_array_equal(np.load(again / "model/seen.npy"), np.load(quantized / "model/seen.npy"))


def test_a_folder_saved_by_transformers_5(run_lane, tiny_folder, imported, tmp_path):
    def renamed(config):
        rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
        del config["rope_scaling"]
        return {"dtype": config.pop("torch_dtype"), "rope_parameters": rope, **config}

    folder = edited_copy(tiny_folder, tmp_path / "new", "config.json", renamed)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>", "bos_token": "<|start|>"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    output, _ = run_lane("model.import", model=folder)
    assert (output / "model/config.json").read_text() == (imported / "model/config.json").read_text()


def test_a_base_model_needs_no_chat_template(run_lane, tiny_folder, tmp_path):
    folder = edited_copy(
        tiny_folder, tmp_path / "base", "tokenizer_config.json", lambda config: config | {"chat_template": None}
    )
    assert (
        "<|end|>" not in load_model(run_lane("model.import", model=folder)[0]).config.token_codec_config.prompt_template
    )


def test_a_model_in_lalamos_registry_uses_that_entry(tiny_folder, tmp_path, monkeypatch):
    # A registered model is too large to fetch, so its entry is applied to the tiny folder.
    repo = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    entry = ModelRegistry.build().repo_to_model[repo]
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    shutil.copy(folder / "config.json", folder / "generation_config.json")
    monkeypatch.setattr(
        ModelRegistry, "build", lambda: SimpleNamespace(repo_to_model={repo: replace(entry, user_role_name="asker")})
    )
    with on_host() as host:
        assert huggingface.convert(folder, repo, host).config.token_codec_config.user_role_name == "asker"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gpt2"}, "'gpt2'. lalamo reads only .*qwen3"), ({"hidden_act": "relu"}, r"config\.hidden_act")],
)
def test_a_config_that_lalamo_cannot_read(run_lane, tiny_folder, tmp_path, change, message):
    with pytest.raises(LaneError, match=message):
        run_lane(
            "model.import",
            model=edited_copy(tiny_folder, tmp_path / "odd", "config.json", lambda config: config | change),
        )


@pytest.mark.parametrize("tied", [True, False])
def test_the_scores_are_those_of_stock_lalamos_forward_pass(run_lane, texts, tmp_path, tied):
    original, _ = run_lane("model.import", model=write_random_model(tmp_path / "hf", **TINY, tied=tied))
    quantized, _ = run_lane("quantize", model=original)
    # More tokens than one chunk of logits, and a last batch that is not full.
    _, metrics = run_lane("eval", model=quantized, original=original, data=texts / "test.txt", samples=5, tokens=201)

    codec = load_model(original).token_codec
    tokens = np.reshape(codec.encode_text((texts / "test.txt").read_text())[:1005], (5, 201))
    expected, actual = stock_log_probs(original, tokens), stock_log_probs(quantized, tokens)
    nats = -np.take_along_axis(actual, tokens[:, 1:, None], -1)
    text_bytes = sum(len(codec.decode_tokens(row[1:].tolist()).encode()) for row in tokens)
    assert metrics["tokens"] == 1000
    assert metrics["kl"] == pytest.approx((np.exp(expected) * (expected - actual)).sum(-1).mean(), rel=1e-3)
    assert metrics["perplexity"] == pytest.approx(math.exp(nats.mean()), rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(nats.sum() / math.log(2) / text_bytes, rel=1e-4)
    assert metrics["top1_agreement"] == pytest.approx((expected.argmax(-1) == actual.argmax(-1)).mean(), abs=2e-3)
    assert metrics["size_mib"] == len(weights(quantized)) / 2**20 < len(weights(original)) / 2**20


def test_only_answers_are_scored(run_lane, imported, model, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "the old river", "completion": "a red bird"}))
    _, metrics = run_lane("eval", model=imported, original=imported, data=tmp_path / "chat.jsonl")
    assert (metrics["kl"], metrics["top1_agreement"]) == (0, 1)
    assert metrics["tokens"] == len(model.token_codec.encode_text("a red bird<|end|>"))


def test_text_that_was_calibrated_or_trained_on_is_refused(run_lane, imported, quantized, dataset, texts, tmp_path):
    (tmp_path / "shifted.txt").write_text("ten birds " + (texts / "train.txt").read_text())
    trained, _ = run_lane("qad.train", model=run_lane("quantize", model=imported)[0], data=dataset, steps=1)
    for output in (quantized, trained):
        with pytest.raises(LaneError, match="overlap the text"):
            run_lane("eval", model=output / "model", original=imported, data=tmp_path / "shifted.txt", tokens=50)
