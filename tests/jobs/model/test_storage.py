import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from lalamo import LanguageModel

from launcher_jobs.model import storage
from launcher_jobs.model.layers import linear_layers, with_layers
from launcher_jobs.model.lazy import in_memory
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.storage import save_model
from launcher_jobs.runtime.mesh import on_host


def contents(folder):
    """Every byte of a model's files, but for the order of the metadata, which varies between lalamo's own saves."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    size = int.from_bytes(files["model.safetensors"][:8], "little")
    header, data = files["model.safetensors"][8 : 8 + size], files["model.safetensors"][8 + size :]
    return files | {"model.safetensors": (size, list(json.loads(header).items()), data)}


def saved_by_lalamo(model, folder):
    with on_host():
        in_memory(model).save(folder)
    return contents(folder)


@pytest.fixture(scope="module", params=[{}, {"hadamard": True, "bits": 8, "embedding_bits": 4}], ids=["int4", "mixed"])
def rounded(request, run_lane, imported):
    return run_lane("quantize", model=imported, method="rtn", **request.param)[0] / "model"


def test_a_folder_opens_and_saves_as_it_does_in_lalamo(rounded, tmp_path):
    with on_host() as host:
        expected = LanguageModel.load(rounded, host)
    model = load_model(rounded)
    for ours, theirs in zip(jax.tree.leaves(model.decoder), jax.tree.leaves(expected.decoder), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)
    assert jax.tree.structure(model.decoder) == jax.tree.structure(expected.decoder)
    save_model(model, tmp_path / "ours", {})
    assert contents(tmp_path / "ours") == saved_by_lalamo(expected, tmp_path / "theirs")


@pytest.mark.parametrize("waiting_bytes", [0, 2**30], ids=["on disk", "in memory"])
def test_pending_matrices_are_made_once_and_in_order(model, rounded, tmp_path, monkeypatch, waiting_bytes):
    monkeypatch.setattr(storage, "WAITING_BYTES", waiting_bytes)
    matrices, made = dict(reversed(linear_layers(load_model(rounded).decoder).items())), []

    def make(path):
        made.append(path)
        return in_memory(matrices[path])

    save_model(model, tmp_path / "ours", {path: partial(make, path) for path in matrices})
    assert made == list(matrices)
    whole = replace(model, decoder=with_layers(model.decoder, matrices))
    assert contents(tmp_path / "ours") == saved_by_lalamo(whole, tmp_path / "theirs")
