"""Runs the real `launch` in a folder of its own."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.base.errors import LaunchError
from launcher.store.home import Home
from launcher.store.runs import Run, run_ids

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
LAUNCH = [sys.executable, "-P", "-m", "launcher"]

T4 = "Tesla T4, 15360 MiB, 7.5"
H100 = "NVIDIA H100 80GB HBM3, 81559 MiB, 9.0"

_NOT_INHERITED = (
    "JAX_",
    "XLA_",
    "LAUNCH_",
    "UZU_",
    "CUDA_",
    "FLA_",
    "TRITON_",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "SLURM",
    "SBATCH_",
    "MODAL_",
    "TF_",
)


def doc_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def wait_until(condition, seconds=120):
    """The limit is only there to turn a hang into a failure. A costly condition is asked less often."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(min(0.02 + 3 * (time.monotonic() - asked), 2))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def by_id(document):
    return {task["id"]: task for task in document["tasks"]}


def stock_reply(workspace, document):
    """The manual's own script, on the trained model, with no launcher around it."""
    is_int4 = "assert model.decoder.transformer.layers[0].mlp.up_projection.weights.spec.quantization_spec.bits == 4"
    command = [
        sys.executable,
        "-c",
        doc_examples("lanes.md", "python")[0] + is_int4,
        by_id(document)["train"]["output"] + "/model",
    ]
    return subprocess.check_output(command, env=workspace.env | {"JAX_PLATFORMS": "cpu"}, text=True)


def states(document):
    return {task["id"]: task["state"] for task in document["tasks"]}


class Workspace:
    # Set for the session, so that children compile each program once.
    compilation_cache = None
    program = LAUNCH

    def __init__(self, path):
        self.path, self._cancelled = path, set()
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        search_path = os.pathsep.join([str(path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env |= {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(path), "PATH": search_path}
        # No test may reach the real cards, or the user's own site file, cluster or Modal account.
        self.env |= {"LAUNCH_NVML": "0", "XDG_CONFIG_HOME": str(path / "config")}
        # The made-up cards of different tests have the same UUIDs.
        self.env["LAUNCH_GPU_LOCKS"] = str(path / "launch-gpus")
        self.env |= {"SLURM_CONF": os.devnull, "MODAL_CONFIG_PATH": str(path / "no-modal.toml")}

        self.env |= {
            "JAX_COMPILATION_CACHE_DIR": str(self.compilation_cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self.env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.cancel_all()

    def cancel_all(self):
        home = Home(self.path / ".launch")
        for run in (Run(home, run_id) for run_id in run_ids(home)):
            # A test may have damaged the record.
            with suppress(LaunchError):
                if run.id not in self._cancelled and any(run.status(task).state.is_active for task in run.tasks):
                    self._cancelled.add(run.id)
                    self.start("cancel", run.id).communicate(timeout=120)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def read(self, name):
        """Waits for a child to write a whole line there."""
        path = self.path / name
        return wait_until(lambda: path.exists() and (text := path.read_text()).endswith("\n") and text).strip()

    def read_output(self, document, task, name):
        return Path(by_id(document)[task]["output"], name).read_text().strip()

    def logged(self, task, text, times=1):
        """Waits for a text in the latest run's log, without a process for each look. Not for Modal."""
        home = Home(self.path / ".launch")
        path = Run(home, max(run_ids(home))).log(task)
        return wait_until(lambda: path.exists() and (log := path.read_text()).count(text) >= times and log, 300)

    def fake_program(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        self.env.pop("CUDA_VISIBLE_DEVICES", None)

    def fake_nvidia_smi(self, script):
        self.fake_program("nvidia-smi", script)

    def fake_gpus(self, *cards, driver="580.65.06"):
        rows = (f"echo '{index}, GPU-{index}abc, {card}, {driver}, [N/A]'" for index, card in enumerate(cards))
        self.fake_nvidia_smi("\n".join(rows))

    def fake_packages(self, **versions):
        """Metadata alone, ahead of whatever is really installed."""
        for name, version in versions.items():
            self.write(f"packages/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        self.env["PYTHONPATH"] = str(self.path / "packages")

    def launch(self, *arguments, status=0):
        command = [*self.program, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=self.path, env=self.env, capture_output=True, errors="replace", timeout=900
        )
        assert result.returncode == status, result.stdout + result.stderr
        # A child's own traceback is quoted behind a bar.
        assert "\nTraceback" not in f"\n{result.stderr}"
        return result

    def json(self, *arguments, status=0):
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return json.loads(self.launch(*arguments[:end], "--json", *arguments[end:], status=status).stdout)

    def start(self, *arguments, before=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([*before, *self.program, *map(str, arguments)], cwd=self.path, env=self.env, **options)

    def finished(self, *run):
        return wait_until(lambda: (document := self.json("status", *run))["state"] != "running" and document)
