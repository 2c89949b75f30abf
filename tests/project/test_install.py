"""Installs as a user does it: outside the checkout, with no lock file, and so with the newest packages allowed."""

import re
import sys

import pytest
from environments import installed, packaged, uv
from workspaces import by_id

pytestmark = pytest.mark.slow

JAX = {"jax", "jaxlib"}
CUDA12, CUDA13 = (JAX | {f"jax-cuda{major}-plugin", f"jax-cuda{major}-pjrt"} for major in (12, 13))
SPEC = """
    steps:
      import: {{lane: model.import, with: {{model: {model}}}}}
      quantize:
        lane: quantize
        with:
          model: ${{output:import}}
          layers: [{{match: '*', bits: 16}}, {{match: '*.down_projection', bits: 4}}]
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return packaged(tmp_path_factory.mktemp("wheel"), "wheel")


def jax_versions(requirements):
    return dict(re.findall(r"^(jax|jaxlib|jax-cuda[\w-]+)==(\S+)", requirements, re.M))


def resolved(folder, wheel, extras, constraints=""):
    (folder / "wanted.txt").write_text(f"launch[{extras}] @ {wheel}")
    (folder / "constraints.txt").write_text(constraints)
    options = ["--python", sys.executable, "--python-platform", "x86_64-manylinux_2_28", "-c", "constraints.txt"]
    return jax_versions(uv("pip", "compile", "wanted.txt", *options, cwd=folder))


@pytest.mark.parametrize(
    ("extras", "packages"),
    [
        ("slurm,modal", set()),
        ("lanes", JAX),
        ("check", CUDA13),
        ("cuda12", CUDA12),
        ("cuda13", CUDA13),
        ("lanes,cuda12,slurm,modal", CUDA12),
        ("lanes,check,cuda13,slurm,modal", CUDA13),
    ],
)
def test_extras_resolve_to_one_version_of_jax(tmp_path, wheel, extras, packages):
    versions = resolved(tmp_path, wheel, extras)
    assert set(versions) == packages and len(set(versions.values())) <= 1, versions


@pytest.mark.parametrize(("extras", "cuda"), [("lanes,check", 13), ("lanes,cuda12", 12), ("lanes,cuda13", 13)])
def test_jax_waits_for_a_plugin_that_is_released_later(tmp_path, wheel, extras, cuda):
    versions = resolved(tmp_path, wheel, extras, constraints=f"jax-cuda{cuda}-plugin<=0.11.2")
    assert len(versions) == 4 and set(versions.values()) == {"0.11.2"}, versions


def test_the_jax_of_a_laptop_has_a_plugin_for_modals_image(tmp_path, wheel):
    assert resolved(tmp_path, wheel, "lanes,modal")["jax"] == resolved(tmp_path, wheel, "lanes,cuda13")["jax"]


def use_fresh_install(workspace, folder, how, extras, model):
    python = installed(folder, how, extras=extras)
    workspace.program = [python.with_name("launch")]
    workspace.env["PATH"] = f"{python.parent}:{workspace.env['PATH']}"
    workspace.write("spec.yaml", SPEC.format(model=model))


def test_a_wheel_with_the_compiler_checks_a_lane_and_starts_lalamo(workspace, tmp_path_factory, tiny_folder):
    use_fresh_install(workspace, tmp_path_factory.mktemp("check"), "wheel", "lanes,check", tiny_folder)
    task = by_id(workspace.json("check", "spec.yaml", "--gpu", "t4"))["quantize"]
    assert (task["basis"], task["compiles"]) == ("compiled", True)
    result = workspace.launch("exec", "--", "lalamo", "--help")
    assert "chat" in result.stdout and "plugin" not in result.stderr


def test_a_git_url_with_the_lanes_quantizes_a_model(workspace, tmp_path_factory, tiny_folder):
    use_fresh_install(workspace, tmp_path_factory.mktemp("lanes"), "git", "lanes", tiny_folder)
    assert workspace.json("run", "spec.yaml")["state"] == "succeeded"
