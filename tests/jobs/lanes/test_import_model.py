"""The `model.import` lane."""

import json
import shutil

import numpy as np
import pytest
from random_model import TEMPLATE
from stock import weights

from launcher.lane import LaneError
from launcher_jobs.model.loading import load_model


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


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gpt2"}, "'gpt2'. lalamo reads only .*qwen3"), ({"hidden_act": "relu"}, "`hidden_act`")],
)
def test_a_config_that_lalamo_cannot_read(run_lane, tiny_folder, tmp_path, change, message):
    with pytest.raises(LaneError, match=message):
        run_lane(
            "model.import",
            model=edited_copy(tiny_folder, tmp_path / "odd", "config.json", lambda config: config | change),
        )
