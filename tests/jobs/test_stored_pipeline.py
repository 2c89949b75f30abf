"""The outputs of a real pipeline, as the release of each format version wrote them, still open and resume.

The model is a random Llama with 2 layers, 32 channels and 288 tokens. `calibrating/` and `training/` are tasks that
were told to stop. `calibrated/` and `trained/losses.json` come from the same tasks when left to finish.
"""

import json
import shutil

import numpy as np
import pytest
from stock import assert_close
from workspaces import ROOT

from launcher_jobs.data.dataset import Dataset
from launcher_jobs.model.layers import linear_layers
from launcher_jobs.model.loading import load_model, vocabulary_digest
from launcher_jobs.outputs.provenance import read_provenance, read_seen
from launcher_jobs.sketch.store import load_sketch

TEXT = {"samples": 16, "tokens": 16}


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("*/pipeline")), ids=lambda folder: folder.parent.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_finished_outputs_open_whole(stored, run_lane):
    original, quantized = load_model(stored / "imported"), load_model(stored / "quantized")
    matrices = linear_layers(original.decoder)
    assert len(matrices) == 8 and linear_layers(quantized.decoder).keys() == matrices.keys()
    sketch = load_sketch(stored / "calibrated/sketch")
    assert sketch.keys() == {*matrices, (".embedding", ".embedding")}
    for path, matrix in matrices.items():
        assert [len(side) for side in sketch[path]] == [size * (size + 1) // 2 for size in matrix.shape[::-1]]

    dataset = Dataset(stored / "dataset", vocabulary_digest(original))
    ids = original.token_codec.encode_text((stored / "train.txt").read_text())
    assert dataset.sequences(range(len(dataset))).tokens.ravel().tolist() == ids[:256]
    targets = dataset.targets(range(16))
    np.testing.assert_allclose(np.exp(targets.top_log_probs).sum(-1) + targets.tail_mass, 1, atol=1e-5)

    history = read_provenance(stored / "quantized/model")
    assert [source["lane"] for source in history["sources"]] == ["model.import", "yaqa.calibrate"]
    assert read_seen(stored / "quantized/model").tolist() == read_seen(stored / "dataset").tolist() != []

    # Today's `quantize` describes the same model in the same words, and may add more.
    again, _ = run_lane("quantize", model=stored / "imported")
    now, then = (json.loads((folder / "layers.json").read_text()) for folder in (again, stored / "quantized"))
    assert list(now) == list(then) and all(now[name].items() >= then[name].items() for name in then)
    assert read_provenance(again / "model")["settings"].keys() >= history["settings"].keys()


@pytest.mark.parametrize(("changes", "step"), [({}, 2), ({"batch_size": 2, "layer_groups": 2}, 4)])
def test_an_interrupted_calibration_resumes(stored, run_lane, capsys, changes, step):
    output, settings = stored / "calibrating", TEXT | changes
    run_lane("yaqa.calibrate", {"output": output}, model=stored / "imported", data=stored / "train.txt", **settings)
    assert f"resuming from the checkpoint at step {step}, after 8 samples" in capsys.readouterr().out

    assert_close(load_sketch(output / "sketch"), load_sketch(stored / "calibrated/sketch"))
    assert not (output / "unfinished").exists()


@pytest.mark.parametrize("microbatch_size", [4, 2])
def test_an_interrupted_training_resumes(stored, run_lane, capsys, microbatch_size):
    output = stored / "training"
    folders = {"model": "quantized", "original": "imported", "sketch": "calibrated", "data": "dataset"}
    settings = {key: stored / name for key, name in (folders | {"validation": "dataset"}).items()}
    labels = set()
    context = {"output": output, "progress": lambda label, *_: labels.add(label)}
    _, metrics = run_lane("qad.train", context, **settings, steps=4, validations=2, microbatch_size=microbatch_size)
    assert "resuming from the checkpoint at step 3" in capsys.readouterr().out and labels == {"training"}

    actual, expected = (json.loads((folder / "losses.json").read_text()) for folder in (output, stored / "trained"))
    assert actual["train_kl"] == pytest.approx(expected["train_kl"], rel=1e-3)
    assert metrics["best_step"] == 4
    assert metrics["validation_kl"] == pytest.approx(expected["validation"][-1]["kl"], rel=1e-3)
    assert len(linear_layers(load_model(output).decoder)) == 8 and not (output / "unfinished").exists()
