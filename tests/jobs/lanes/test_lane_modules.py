"""What the launcher sees of the lanes, and what importing their code does to a fresh process."""

import json
import subprocess
import sys

import pytest
from workspaces import ROOT

from launcher.plugins import load_lane
from launcher.spec.document import Document
from launcher.spec.graph import build_job
from launcher.spec.steps import Flags

ARTIFACTS = {
    "model.import": "model",
    "yaqa.calibrate": None,
    "quantize": "model",
    "qad.dataset": None,
    "qad.train": "model",
    "eval": None,
}


def printed(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()


def test_only_the_lanes_that_write_a_model_show_one():
    assert {name: load_lane(name).display.artifact for name in ARTIFACTS} == ARTIFACTS


def test_each_logged_curve_has_a_title(run_lane, imported, quantized, dataset, texts):
    for name, settings in {
        "qad.train": {"data": dataset, "steps": 1},
        "eval": {"original": imported, "data": texts / "test.txt", "tokens": 32},
    }.items():
        logged = set()
        context = {"log": lambda step, logged=logged, **values: logged.update(values)}
        _, metrics = run_lane(name, context, model=quantized, **settings)
        assert logged == set(load_lane(name).display.curves)
    by_size, by_bits = load_lane("eval").display.scatters
    assert {by_size.x_metric, by_size.y_metric, by_bits.x_metric, by_bits.y_metric} <= set(metrics)


def test_loading_the_lanes_imports_nothing_of_the_lanes_extra():
    program = (
        f"import sys, launcher.plugins as p; [p.load_lane(name) for name in {list(ARTIFACTS)}]; print(*sys.modules)"
    )
    modules = set(printed(program))
    assert "launcher_jobs.lanes.train.lane" in modules
    assert not modules & {"jax", "lalamo", "numpy", "huggingface_hub", "polars", "webencodings"}


def test_every_package_that_uses_jax_sets_it_up_first():
    users = {path.parent for path in (ROOT / "jobs").rglob("*.py") if "\nimport jax" in path.read_text()}
    assert len(users) >= 5
    assert [folder.name for folder in users if "import jax_setup" not in (folder / "__init__.py").read_text()] == []


@pytest.mark.slow
def test_one_module_alone_gets_lalamo_first_and_standard_promotion():
    program = """
import sys
class Spy:
    def find_spec(self, name, *_):
        if name in ("jax", "lalamo"):
            print(name)
sys.meta_path.insert(0, Spy())
import launcher_jobs.quant.rotation, jax
print(jax.config.jax_numpy_dtype_promotion)
"""
    first, *_, promotion = printed(program)
    assert first == "lalamo" and promotion.lower().endswith("standard")


def test_the_settings_that_change_only_speed_or_memory(tiny_folder, tmp_path):
    needed = {"eval": {"original": str(tiny_folder)}, "qad.train": {"data": str(tmp_path)}}
    steps = {
        name.replace(".", "_"): {"lane": name, "with": {"model": str(tiny_folder), **needed.get(name, {})}}
        for name in ARTIFACTS
    }
    (tmp_path / "spec.yaml").write_text(json.dumps({"steps": steps}))
    assert {task.lane: task.speed_settings for task in build_job(Document(tmp_path / "spec.yaml"), Flags()).tasks} == {
        "model.import": (),
        "yaqa.calibrate": ("batch_size", "layer_groups", "checkpoint_seconds"),
        "quantize": ("batch_size",),
        "qad.dataset": ("batch_size",),
        "qad.train": ("microbatch_size", "checkpoint_seconds"),
        "eval": ("batch_size",),
    }
