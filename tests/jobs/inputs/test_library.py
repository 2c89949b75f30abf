import os
import subprocess
import sys

import pytest
from random_model import made_up_text

PLAN = """
import os, sys
from pathlib import Path
from launcher_jobs.lanes.import_model.lane import LANE

os.sched_getaffinity = lambda _: range(4)
LANE.require(LANE.settings(model=Path(sys.argv[1])))
assert "transformers" not in sys.modules
"""

# What the lanes' processes do before they compute, after planning has read the model's config and tokenizer.
START = """
import importlib, sys
from pathlib import Path
from launcher.lane import Context

for lane in ("import_model", "calibrate", "quantize", "yaqa", "dataset", "train", "evaluate"):
    importlib.import_module(f"launcher_jobs.lanes.{lane}.run")
from launcher_jobs.data.corpus import read_corpus
from launcher_jobs.inputs.data_checks import check_data
from launcher_jobs.model.loading import load_model

folder, text = map(Path, sys.argv[1:])
model = load_model(folder)
for number, data in enumerate([text, "builtin:heldout"]):
    (output := text.parent / str(number)).mkdir()
    with read_corpus(check_data(data, "data", 2), model, 2, 256, Context(output=output)) as corpus:
        print(len(corpus), "transformers" in sys.modules)
"""


@pytest.fixture
def with_torch(tmp_path):
    """An environment in which PyTorch seems to be installed, and fails if it is imported."""
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    (metadata := tmp_path / "torch-2.13.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    return os.environ | {"PYTHONPATH": str(tmp_path), "HF_ASSETS_CACHE": str(tmp_path / "assets")}


def test_planning_imports_no_pytorch_and_leaves_the_callers_transformers_alone(with_torch, tiny_folder):
    subprocess.run([sys.executable, "-c", PLAN, tiny_folder], env=with_torch, check=True)
    plain = subprocess.run(
        [sys.executable, "-c", "from transformers import AutoTokenizer"], env=with_torch, capture_output=True
    )
    assert b"PyTorch was imported" in plain.stderr


@pytest.mark.slow
def test_a_lane_imports_no_pytorch_and_transformers_only_for_chats(with_torch, tiny_folder, tmp_path):
    subprocess.run([sys.executable, "-c", PLAN, tiny_folder], env=with_torch, check=True)
    (text := tmp_path / "text.txt").write_text(made_up_text(0, 1000))
    printed = subprocess.check_output([sys.executable, "-c", START, tiny_folder, text], env=with_torch, text=True)
    assert printed.splitlines() == ["2 False", "2 True"]
