"""`launch doctor`, with real libraries and stand-ins for the cards."""

import json

import pytest
from workspaces import T4


def verdicts(document):
    return {check["check"]: check["verdict"] for check in document["checks"]}


def test_doctor_tries_the_libraries_of_the_named_python(workspace, torch_python):
    found = verdicts(workspace.json("doctor"))
    assert (found["cards"], found["jax"], found["attention jax/xla"], found["attention jax/cudnn"]) == (
        "no",
        "ok",
        "ok",
        "no",
    )
    found = verdicts(workspace.json("doctor", "--python", torch_python))
    assert (found["attention torch/math"], found["attention torch/cudnn"]) == ("ok", "no") and "jax" not in found


def test_doctor_finds_an_old_driver_a_shadowed_wheel_and_a_silent_slurm(workspace):
    workspace.fake_gpus(T4, driver="550.54.15")
    workspace.fake_packages(jax_cuda13_plugin="0.12.1")
    for name in ("packages/nvidia/cu13/lib/libcublas.so.13", "module/libcublas.so.13"):
        workspace.write(name, "")
    for name in ("sbatch", "squeue", "sinfo", "scancel", "scontrol"):
        workspace.fake_program(name, "echo 'Unable to contact slurm controller'; exit 1")
    workspace.env |= {"LD_LIBRARY_PATH": "module", "CUDA_VISIBLE_DEVICES": "GPU-0abc"}
    document = workspace.json("doctor", status=1)
    found = verdicts(document)
    assert (found["wheels"], found["jax"], found["library path"], found["slurm"]) == (
        "problem",
        "problem",
        "warning",
        "warning",
    )
    assert "need driver 580, and this one is 550.54.15" in json.dumps(document)


def test_doctor_goes_on_after_a_broken_probe(workspace):
    workspace.fake_nvidia_smi("exit 9")
    workspace.env["XLA_FLAGS"] = "--a b"
    found = verdicts(workspace.json("doctor", status=1))
    assert (found["cards"], found["settings"]) == ("problem", "problem") and "nvcc" in found


def details(document):
    return {check["check"]: check["detail"] for check in document["checks"] if check["verdict"] == "problem"}


@pytest.mark.parametrize(
    ("failure", "shown"),
    [
        ("raise ImportError('no libfoo\\nInstall it.')", "ImportError: no libfoo Install it."),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "it died of signal 11 (Segmentation fault)"),
        ("os.write(2, b'Check failed: x\\n'); os.abort()", "it died of signal 6 (Aborted): Check failed: x"),
        ("os._exit(7)", "it exited with status 7"),
    ],
)
def test_doctor_shows_what_ended_a_library_and_not_its_warnings(workspace, failure, shown):
    workspace.fake_packages(jax="0.12.1")
    warns = "import atexit, os, signal, warnings\nwarnings.warn(\n'early')\natexit.register(warnings.warn, 'late')\n"
    workspace.write("packages/jax/__init__.py", warns + failure)
    assert details(workspace.json("doctor", status=1)) == {"jax": shown}


def test_doctor_names_a_mismatched_plugin_and_the_fix(workspace, mismatched_jax):
    workspace.env["PYTHONPATH"] = str(mismatched_jax)
    (problem,) = details(workspace.json("doctor", status=1)).values()
    assert "jaxlib 0.12.2 does not match jax-cuda13-pjrt 0.12.1 and jax-cuda13-plugin 0.12.1" in problem
    assert "'jax[cuda13-local]'`" in problem
