"""A real jaxlib with the CUDA plugin of another release, which crashes JAX unless the launcher steps in."""

import json
import subprocess
import sys

import pytest
from workspaces import T4, by_id

from launcher.check import rehearsing
from launcher.hardware.target import GpuRequest, catalog_target
from launcher.software.jax_plugins import has_other_plugins
from launcher.software.packages import Software

PLATFORM = "import jax; print(jax.devices()[0].platform)"
MISMATCH = "jaxlib 0.12.2 does not match jax-cuda13-pjrt 0.12.1 and jax-cuda13-plugin 0.12.1"
# It registers itself as a real plugin does, and lends JAX a CPU client under its own name.
OTHER_PLUGIN = """
    from jax._src import xla_bridge

    def initialize():
        xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client, priority=400)
"""


@pytest.fixture
def mismatched(workspace, mismatched_jax):
    workspace.env["PYTHONPATH"] = str(mismatched_jax)
    return workspace


def test_exec_without_a_card_keeps_jax_off_the_cuda_plugin(mismatched):
    alone = subprocess.run([sys.executable, "-c", PLATFORM], env=mismatched.env, capture_output=True, text=True)
    assert alone.returncode < 0 or "plugin configuration error" in alone.stderr
    result = mismatched.launch("exec", "--", "lalamo", "--help")
    assert "chat" in result.stdout and MISMATCH in " ".join(result.stderr.split())
    assert mismatched.launch("exec", "--", "python", "-c", PLATFORM).stdout == "cpu\n"
    assert mismatched.launch("exec", "--", "printenv", "JAX_PLATFORMS").stdout == "cpu\n"


def test_exec_does_not_hide_an_accelerator_that_no_probe_knows(mismatched):
    mismatched.write("other/jax_plugins/other.py", OTHER_PLUGIN)
    mismatched.env["PYTHONPATH"] += f":{mismatched.path / 'other'}"
    script = "import jax.extend; print(*sorted(jax.extend.backend.backends()))"
    assert mismatched.launch("exec", "--", "python", "-c", script).stdout == "cpu other\n"


@pytest.mark.parametrize(
    ("name", "text", "is_other"),
    [
        ("jax_plugins/xla_cuda13/__init__.py", "", False),
        ("jax_plugins/__pycache__/a.pyc", "", False),
        ("jax_plugins/metal_plugin/__init__.py", "", True),
        ("jax_cuda13_pjrt-1.dist-info/entry_points.txt", "[jax_plugins]\nxla_cuda13 = jax_plugins.xla_cuda13", False),
        ("neuron-1.dist-info/entry_points.txt", "[jax_plugins]\nneuron = neuron", True),
        ("tool-1.dist-info/entry_points.txt", "[console_scripts]\ntool = tool:main", False),
    ],
)
def test_plugins_are_found_by_folder_and_by_entry_point(workspace, name, text, is_other):
    workspace.write(name, text)
    assert has_other_plugins(Software(search_path=(str(workspace.path), "/absent"))) == is_other


def test_a_lane_on_a_card_is_refused_before_it_starts_and_check_does_not_blame_it(mismatched, tiny_folder):
    settings = {"model": str(tiny_folder), "layers": [{"match": "*", "bits": 16}, {"match": "*.down_*", "bits": 4}]}
    mismatched.write("spec.yaml", json.dumps({"steps": {"quantize": {"lane": "quantize", "with": settings}}}))
    task = by_id(mismatched.json("check", "spec.yaml", "--gpu", "t4"))["quantize"]
    assert (task["basis"], task["compiles"], task["fits"]) == ("estimate", None, True)
    assert MISMATCH in task["reason"] and "'jax[cuda13-local]'`" in task["reason"]
    mismatched.fake_gpus(T4)
    refused = mismatched.launch("run", "spec.yaml", "--gpu", "t4", status=3).stderr
    assert "'cuda-plugin'" in refused and MISMATCH in refused and not list(mismatched.path.glob(".launch/runs/*"))


def test_check_estimates_when_only_its_own_compiler_folder_is_mismatched(workspace, monkeypatch):
    workspace.fake_packages(jax_cuda13_plugin="0.11.0", nvidia_cuda_nvcc="13.0")
    monkeypatch.setattr(rehearsing, "COMPILER_FOLDER", workspace.path / "packages")
    monkeypatch.setattr(rehearsing, "cuda_compiler", rehearsing.cuda_compiler.__wrapped__)
    why = rehearsing.why_estimated(catalog_target(GpuRequest("t4", 1)))
    assert "jax-cuda13-plugin 0.11.0" in why and "jax[cuda13" in why and str(workspace.path / "packages") in why
