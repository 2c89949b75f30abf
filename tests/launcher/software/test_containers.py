"""A step's image. Apptainer is real. Docker, Podman and Pyxis are held to the options in their manuals."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from containers import FAKE_DOCKER
from experiments import site_for
from sites import Site
from workspaces import ROOT, T4, by_id, states

from launcher.base.errors import Refusal
from launcher.hardware.device import Device, Vendor
from launcher.software.containers import Access, Container, Engine, in_container

AWKWARD = "two words, 'single' \"double\" $HOME `id` \\\nnext line é"
INSIDE = """
    import json, os, sys
    seen = {"python": sys.executable, "path": os.environ["PYTHONPATH"], "value": os.environ["VALUE"]}
    seen |= {"token": len(os.environ["MY_TOKEN"]), "read": [open(name).read() for name in sys.argv[1:]]}
    seen |= {"hooked": "_launch_hooks" in sys.modules, "cards": os.environ["CUDA_VISIBLE_DEVICES"]}
    json.dump(seen, open(os.environ["LAUNCH_OUTPUT"] + "/metrics.json", "w"))
"""
# It takes a moment to save, and then starts a program of the image, which must still be mounted.
SAVES = 'cd "$LAUNCH_OUTPUT"; [ -e saved ] && exec cat saved; trap "sleep 1; python -V > saved; exit" TERM; echo started; while :; do sleep 0.1; done'
CARD = Device(name="Tesla T4", arch="7.5", memory_mib=15360, uuid="GPU-0abc")


@pytest.mark.parametrize("backend", ["local", "slurm", "ssh"])
def test_a_command_in_apptainer_has_its_inputs_environment_and_hooks(request, workspace, image, backend):
    site = site_for(request, workspace, backend)
    workspace.fake_gpus(T4, T4)
    workspace.env["MY_TOKEN"] = "hunter2-secret"
    workspace.write("inside.py", INSIDE)
    # Apptainer mounts /tmp and the home folder by itself, so only a file elsewhere shows that inputs are mounted.
    outside = ROOT / f".tools/an input, {os.getpid()}"
    outside.write_text("outside")
    request.addfinalizer(outside.unlink)
    command = ["python", "inside.py", str(outside), "${output:first}/made"]
    inside = {"command": command, "image": image, "inputs": [str(outside)], "env": {"VALUE": AWKWARD}}
    steps = {"first": {"command": ["sh", "-c", "printf earlier > $LAUNCH_OUTPUT/made"]}}
    steps["a"] = inside | {"secrets": ["MY_TOKEN"], "resources": {"gpu": "t4"}}
    task = by_id(site.run({"steps": steps}))["a"]
    workspace.launch("fetch")
    seen = json.loads(Path(task["output"], "metrics.json").read_text())
    assert seen.pop("path").endswith(":/of/the/image") and seen.pop("cards")
    assert seen == {
        "python": "/opt/python/bin/python",
        "value": AWKWARD,
        "token": 14,
        "read": ["outside", "earlier"],
        "hooked": True,
    }
    assert task["packages"] == {"jax": "0.12.1"}


def test_a_cancel_reaches_the_job_in_its_container_and_a_changed_image_runs_again(workspace, image):
    site, copy = Site(workspace, "local", None), shutil.copy(image, workspace.path / "copy.sif")
    spec = {"steps": {"a": {"command": ["sh", "-c", SAVES], "image": "copy.sif", "cache": True, "code": []}}}
    site.run(spec, "--detach")
    workspace.logged("a", "started")
    assert states(workspace.json("cancel")) == {"a": "cancelled"}
    assert workspace.json("resume")["state"] == "succeeded" and "Python 3" in workspace.launch("logs").stdout
    assert workspace.json("plan", "spec.yaml")["tasks"][0]["cached"]
    with Path(copy).open("ab") as file:
        file.write(bytes(4096))
    assert "the image" in workspace.json("plan", "spec.yaml")["tasks"][0]["why"]


def test_a_missing_runtime_is_refused_before_any_step(workspace):
    workspace.env["PATH"] = str(workspace.path / "bin")
    steps = {
        "first": {"command": ["/bin/true"]},
        "a": {"command": ["true"], "image": "python:3.12", "needs": ["first"]},
    }
    error = Site(workspace, "local", None).run({"steps": steps}, status=2)["error"]
    assert "steps.a.image: python:3.12 needs apptainer or singularity or podman or docker" in error
    assert workspace.json("ls")["runs"] == []


def test_docker_pulls_once_gets_no_value_on_its_command_line_and_is_keyed_by_the_images_id(workspace):
    site = Site(workspace, "local", None, containers="docker")
    workspace.write("bin/docker", FAKE_DOCKER).chmod(0o755)
    workspace.env |= {"MY_TOKEN": "hunter2-secret", "LD_LIBRARY_PATH": "/of/the/host"}
    step = {
        "command": ["sh", "-c", "echo $MY_TOKEN $PWD [$LD_LIBRARY_PATH]"],
        "secrets": ["MY_TOKEN"],
        "cache": True,
        "code": [],
    }
    assert "manifest unknown" in site.run({"steps": {"a": step | {"image": "missing"}}}, status=2)["error"]
    spec = {"steps": {"a": step | {"image": "python:3.12"}}}
    assert [states(site.run(spec))["a"] for _ in range(2)] == ["succeeded", "cached"]
    assert workspace.launch("logs").stdout == f"[secret] {workspace.path} []\n"
    workspace.write("bin/image", "another")
    assert states(site.run(spec)) == {"a": "succeeded"}
    calls = (workspace.path / "bin/calls").read_text()
    assert calls.count('["pull", "python:3.12"]') == 1 and "hunter2" not in calls
    *_, started, removed = (call for call in map(json.loads, calls.splitlines()) if call[0] != "image")
    assert removed[:2] == ["rm", "--force"] and f"--name={removed[2]}" in started


@pytest.mark.parametrize(
    ("engine", "card", "options"),
    [
        (Engine.APPTAINER, CARD, ["--nv", "--cleanenv", "--mount", 'type=bind,"source=/a,b","destination=/a,b"']),
        (Engine.APPTAINER, Device(name="MI300X", vendor=Vendor.AMD, arch="gfx942", memory_mib=1), ["--rocm"]),
        (Engine.DOCKER, CARD, ['--gpus="device=GPU-0abc"', "--init", "--rm", f"--user={os.getuid()}:{os.getgid()}"]),
        (Engine.PODMAN, CARD, ["--device=nvidia.com/gpu=GPU-0abc", "--env=NAME"]),
    ],
)
def test_an_engine_is_given_the_card_and_the_mounts(engine, card, options):
    access = Access(env={"NAME": "its value"}, paths=[Path("/a,b")], cards=[card])
    arguments, env = in_container(Container(engine, "image"), ["true"], access)
    assert set(options) <= set(arguments) and "its value" in env.values() and "its value" not in str(arguments)


def test_pyxis_gets_its_own_spelling_of_an_image_and_passes_a_stop_on(tmp_path):
    access = Access(env={"NAME": "value"}, paths=[tmp_path], directory=tmp_path)
    arguments, _ = in_container(Container(Engine.PYXIS, "nvcr.io/nvidia/jax:25.01"), ["sh", "-c", SAVES], access)
    expected = ["--container-image=nvcr.io#nvidia/jax:25.01", f"--container-mounts={tmp_path}:{tmp_path}"]
    assert {*expected, f"--container-workdir={tmp_path}", "--container-env=NAME"} <= set(arguments)
    env = os.environ | {"LAUNCH_OUTPUT": str(tmp_path)}
    with subprocess.Popen(arguments[arguments.index("sh") :], env=env, stdout=subprocess.PIPE, text=True) as task:
        assert task.stdout.readline() == "started\n"
        task.send_signal(signal.SIGUSR1)
        task.wait(60)
    assert (tmp_path / "saved").exists()
    with pytest.raises(Refusal, match="a comma or a colon"):
        in_container(Container(Engine.PYXIS, "ubuntu"), ["true"], Access(env={}, paths=[Path("/a,b")]))


def test_a_site_that_names_pyxis_and_lacks_it_is_refused(slurm):
    slurm.configure(containers="pyxis")
    assert (
        "srun has no --container-image"
        in slurm.run({"steps": {"a": {"command": ["true"], "image": "ubuntu"}}}, status=2)["error"]
    )


def test_modal_builds_a_steps_function_on_its_image(modal):
    steps = {"own": {"command": ["true"], "image": "nvcr.io/nvidia/jax:25.01"}, "plain": {"command": ["true"]}}
    assert modal.run({"steps": steps})["state"] == "succeeded"
    assert "FROM nvcr.io/nvidia/jax:25.01" in str(modal.handle.sent("ImageGetOrCreate"))
    assert (
        "Modal cannot run"
        in modal.run({"image": "/images/mine.sif", "steps": {"a": steps["plain"]}}, status=3)["error"]
    )
