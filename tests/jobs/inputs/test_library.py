import os
import subprocess
import sys

import pytest

PLAN = """
import os, sys
from pathlib import Path
from launcher_jobs.lanes.import_model.lane import LANE

os.sched_getaffinity = lambda _: range(4)
LANE.require(LANE.settings(model=Path(sys.argv[1])))
assert "transformers" not in sys.modules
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
