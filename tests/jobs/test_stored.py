"""A small sketch, data set and checkpoint of each format version, as the release of that version wrote them."""

import numpy as np
import pytest
from workspaces import ROOT

from launcher_jobs.data.dataset import Dataset
from launcher_jobs.outputs.provenance import read_provenance, read_seen
from launcher_jobs.runtime.checkpoint import load_checkpoint
from launcher_jobs.sketch.store import load_sketch


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/stored").iterdir()), ids=lambda folder: folder.name)
def test_they_open_whole(folder):
    ((path, factors),) = load_sketch(folder / "sketch").items()
    assert path[-2] == ".up_projection" and [side.tolist() for side in factors] == [[1, 2, 3], [4]]
    dataset = Dataset(folder / "dataset", "words")
    assert dataset.sequences(range(1)).tokens.tolist() == [[5, 6]] and dataset.targets(range(1)).tail_mass.tolist() == [
        [0.5, 0.25]
    ]
    assert read_provenance(folder / "dataset")["lane"] == "qad.dataset" and read_seen(folder / "dataset").tolist() == [
        7
    ]
    state, record = load_checkpoint(folder / "checkpoint.safetensors", {"moments": np.zeros(2)})
    assert (state["moments"].tolist(), record) == ([8, 9], {"step": 3})
