"""Lanes only read earlier outputs, and name the setting and the path when one of those is incomplete."""

import shutil
from pathlib import Path

import pytest
from workspaces import ROOT

from launcher.lane import Context, LaneError
from launcher.plugins import load_lane

TRAIN = {"model": "quantized", "original": "imported", "data": "dataset", "validation": "other", "sketch": "calibrated"}
LANES = {
    "model.import": {"model": "imported"},
    "yaqa.calibrate": {"model": "imported", "data": "dataset"},
    "quantize": {"model": "imported", "sketch": "calibrated"},
    "qad.train": TRAIN,
    "eval": {"model": "quantized", "original": "imported", "data": "dataset"},
}


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/1/pipeline", tmp_path / "stored")
    shutil.copytree(folder / "dataset", folder / "other")
    (tmp_path / "output").mkdir()
    return folder


def damage(path, how):
    for file in [each for each in (path, *path.rglob("*")) if each.is_file()]:
        if how == "missing":
            file.unlink()
        else:
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize(
    ("name", "key", "file"),
    [
        ("model.import", "model", "."),
        ("quantize", "model", "model/config.json"),
        ("quantize", "model", "model/model.safetensors"),
        ("eval", "original", "model/tokenizer.json"),
        ("quantize", "sketch", "."),
        ("quantize", "sketch", "sketch/_METADATA"),
        ("quantize", "sketch", "sketch/ocdbt.process_0/d"),
        ("qad.train", "sketch", "sketch/manifest.ocdbt"),
        ("yaqa.calibrate", "data", "."),
        ("yaqa.calibrate", "data", "dataset.json"),
        ("qad.train", "data", "."),
        ("qad.train", "validation", "shard-000000008.safetensors"),
    ],
)
def test_an_incomplete_output(stored, name, key, file, how):
    lane, paths = load_lane(name), {setting: stored / folder for setting, folder in LANES[name].items()}
    damage(paths[key] / file, how)
    with pytest.raises(LaneError) as caught:
        lane.run(lane.settings(**paths), Context(output=stored.parent / "output"))
    assert caught.value.key == key and str(paths[key]) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "shard", "file"),
    [("qad.dataset", "dataset", "shard-000000008.safetensors"), ("yaqa.calibrate", "calibrated", "provenance.json")],
)
def test_a_merge_leaves_no_shard_out(stored, run_lane, name, shard, file):
    (stored / shard / file).unlink()
    with pytest.raises(LaneError, match=f"there is no .*{file}"):
        run_lane(
            name, merge=[stored / shard], model=stored / "imported", data=stored / "train.txt", tokens=16, samples=16
        )


def test_linked_files_are_never_written(stored, run_lane):
    def contents():
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in (stored / "dataset").iterdir()}

    before, output = contents(), stored.parent / "output"
    # The second time is a retry, which finds the links of the first.
    for _ in range(2):
        run_lane("qad.dataset", {"output": output}, merge=[stored / "dataset"], model=stored / "imported")
    assert contents() == before
    assert {Path(path.name).suffix for path in output.iterdir() if path.stat().st_nlink > 1} == {".safetensors"}
