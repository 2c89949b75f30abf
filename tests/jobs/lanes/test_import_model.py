"""The `model.import` lane."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from random_model import TEMPLATE, TINY, write_large_model
from safetensors.numpy import load_file, save_file
from stock import weights

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.model.loading import load_model

# Prints how far saving raises the process's peak of resident memory, and what the lane declares for that.
MEASURE_SAVING = """
import re, sys
from pathlib import Path
from launcher_jobs.model import loading, storage, threads

def status_bytes(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

threads.IN_FLIGHT_BYTES = loading.IN_FLIGHT_BYTES = 2**26
source, output = map(Path, sys.argv[1:])
model, before = loading.load_model(source), status_bytes("VmRSS")
storage.save_model(model, output, {})
print(status_bytes("VmHWM") - before, loading.placeholder_model(source).converting_bytes)
"""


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [{"mlp": 4096, "layers": 16}, {"mlp": 768, "layers": 4, "experts": 32, "active": 4}],
    ids=["dense", "experts"],
)
def test_memory_is_that_of_a_few_matrices(tmp_path, sizes):
    source = write_large_model(tmp_path / "source", **TINY | {"hidden": 768} | sizes)
    printed = subprocess.check_output([sys.executable, "-c", MEASURE_SAVING, source, tmp_path / "saved"], text=True)
    grown, declared = map(int, printed.split())
    # Tracing lalamo's exporter takes a little too.
    assert grown < declared + 2**25 < 0.6 * (tmp_path / "saved/model.safetensors").stat().st_size


@pytest.mark.parametrize("stored_as", ["bfloat16", "float32", "int4"])
def test_the_declared_disk_space_is_the_size_of_the_weights(run_lane, tiny_folder, imported, tmp_path, stored_as):
    if stored_as == "int4":
        source, _ = run_lane("quantize", model=imported, method="rtn")
    else:
        file = (source := shutil.copytree(tiny_folder, tmp_path / "source")) / "model.safetensors"
        save_file({name: array.astype(stored_as) for name, array in load_file(file).items()}, file)
    lane, context = load_lane("model.import"), Context(output=tmp_path)
    rehearsal = MeasuringRehearsal(context, jax.devices, lambda _: None, compiles=False, has_devices=False)
    lane.rehearse(lane.settings(model=source), rehearsal)
    saved = weights(run_lane("model.import", model=source)[0])
    header_bytes = 8 + int.from_bytes(saved[:8], "little")
    assert rehearsal.disk_bytes == pytest.approx(len(saved) - header_bytes, rel=0.03)
