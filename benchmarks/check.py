"""Sets the peaks that `launch check` predicts beside those of the real lanes, on the card that is here.

Jobs for the T4 run here under a T4's settings, with the allocator capped to what a T4 can give. Peaks are of arrays and
scratch memory, without the CUDA context. Jobs share the card as far as their predictions allow.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shapes import random_model

from launcher import api
from launcher.cli.render.text import table
from launcher.hardware.catalog import find_cards
from launcher.hardware.memory import MIB, context_mib, room_bytes
from launcher.hardware.target import card_id
from launcher.spec.schema import fill_outputs

HERE = Path(__file__).parent
SPEC = HERE.parent / "configs/qad.yaml"
LAUNCH = [sys.executable, "-P", "-m", "launcher"]
STEPS = {
    "calibrate": (),
    "quantize": ("calibrate",),
    "yaqa": (),
    "dataset": (),
    "train": ("rtn", "dataset", "calibrate"),
    "eval_rtn": ("rtn",),
}
# The spec has no step with this lane.
YAQA = {
    "lane": "yaqa.quantize",
    "with": {"model": "${output:import}"} | {name: f"${{vars.{name}}}" for name in ("data", "samples", "tokens")},
}
SCALES_ONLY = {"learning_rate": 0, "zero_point_learning_rate": 0}
REFIT = {"original": "${output:import}", "sketch": "${output:calibrate}", "steps": 0, **SCALES_ONLY}


class Job(NamedTuple):
    shape: str
    step: str
    tokens: int
    settings: dict[str, Any]
    card: str | None = None


JOBS = [
    Job("LLAMA_8B", "train", 2048, {"batch_size": 4, "microbatch_size": 2, **SCALES_ONLY}),
    Job("LLAMA_8B", "quantize", 2048, {"batch_size": 4}),
    Job("LLAMA_8B", "calibrate", 2048, {"batch_size": 2, "widest_output": 8192}),
    Job("LLAMA_3B", "train", 2048, {"batch_size": 4, "microbatch_size": 2}),
    Job("LLAMA_3B", "calibrate", 1024, {"batch_size": 4, "layer_groups": 2}),
    Job("LLAMA_1B", "train", 2048, {"batch_size": 16, "microbatch_size": 4}),
    Job("LLAMA_1B", "quantize", 2048, {"batch_size": 8}),
    Job("LLAMA_1B", "calibrate", 2048, {"batch_size": 4}),
    Job("LLAMA_1B", "calibrate", 512, {"batch_size": 8, "sketch": "a"}),
    Job("LLAMA_1B", "dataset", 2048, {"batch_size": 8}),
    Job("LLAMA_1B", "eval_rtn", 2048, {"batch_size": 4, "tokens": 2048}),
    Job("SMOLLM2_135M", "train", 256, {}),
    Job("SMOLLM2_135M", "train", 2048, {"batch_size": 16, "microbatch_size": 16}),
    Job("SMOLLM2_135M", "quantize", 256, {}),
    Job("SMOLLM2_135M", "calibrate", 256, {}),
    Job("SMOLLM2_135M", "calibrate", 2048, {"batch_size": 16}),
    Job("LLAMA_1B", "calibrate", 1024, {"batch_size": 2, "layer_groups": 4}, "t4"),
    Job("LLAMA_1B", "calibrate", 1024, {"batch_size": 2}, "t4"),
    Job("LLAMA_1B", "quantize", 1024, {}, "t4"),
    Job("LLAMA_1B", "train", 1024, {"batch_size": 8, "microbatch_size": 4, **SCALES_ONLY}, "t4"),
    Job("LLAMA_1B", "train", 1024, {}, "t4"),
    Job("SMOLLM2_135M", "train", 2048, {"batch_size": 16, "microbatch_size": 8}, "t4"),
    Job("SMOLLM2_135M", "train", 2048, {"batch_size": 32, "microbatch_size": 32}, "t4"),
    Job("LLAMA_8B", "train", 2048, {"batch_size": 2, **REFIT}),
    Job("LLAMA_1B", "train", 2048, REFIT),
    Job("SMOLLM2_135M", "train", 256, REFIT),
    Job("LLAMA_1B", "train", 1024, REFIT, "t4"),
    Job("LLAMA_8B", "yaqa", 2048, {"output_block": 4096}),
    Job("LLAMA_1B", "yaqa", 2048, {"output_block": 4096}),
    Job("SMOLLM2_135M", "yaqa", 256, {}),
    Job("LLAMA_1B", "yaqa", 1024, {"batch_size": 2, "output_block": 4096}, "t4"),
]


class Card:
    def __init__(self) -> None:
        (self.device,) = api.devices()
        self._free, self._changed = 0.9 * self.device.memory_mib, threading.Condition()

    @contextmanager
    def share(self, mib: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= mib)
            self._free -= mib
        yield
        with self._changed:
            self._free += mib
            self._changed.notify_all()


def launch(*arguments: Any, home: Path) -> Any:
    environment = os.environ | {"LAUNCH_HOME": str(home)}
    result = subprocess.run([*LAUNCH, *map(str, arguments), "--json"], env=environment, capture_output=True, text=True)
    assert '"tasks"' in result.stdout, result.stdout + result.stderr
    return {task["step"]: task for task in json.loads(result.stdout)["tasks"]}


def overrides(job: Job, model: Path, steps: tuple[str, ...]) -> list[str]:
    samples = 2 * job.settings.get("batch_size", 4)
    text = model.parent.parent / "text.txt"
    sizes = {"model": model, "data": text, "eval_data": text.with_stem("other"), "tokens": job.tokens}
    sizes |= {"samples": samples, "train_samples": samples, "steps": 2}
    others = {"rtn", "eval_yaqa", "eval_qad", *STEPS} - {job.step, *steps}
    return [
        *(f"vars.{name}={value}" for name, value in sizes.items()),
        "steps.train.with={model: '${output:rtn}', learning_rate: 0.001, zero_point_learning_rate: 0.001}",
        "steps.dataset.with.mix_in=0",
        f"steps.yaqa={json.dumps(YAQA)}",
        *(f"steps.{job.step}.with.{name}={value}" for name, value in job.settings.items()),
        *(f"steps.{name}=null" for name in others),
    ]


def prepare(name: str, folder: Path) -> dict[str, str]:
    """The model's first layer, as imported and as rounded to nearest."""
    shape = getattr(random_model, name)
    model = random_model.write_random_model(folder / "layer", **shape | {"layers": 1})
    tasks = launch("run", SPEC, *overrides(Job(name, "rtn", 16, {}), model, ()), "--gpu", "none", home=folder / "home")
    return {step: task["output"] for step, task in tasks.items()}


def write_dataset(job: Job, folder: Path) -> str:
    """Made-up targets of the right shapes."""
    import numpy as np
    from safetensors.numpy import save_file

    rows, generator = 4 * job.settings.get("batch_size", 4), np.random.default_rng(0)
    folder.mkdir()
    ids = generator.integers(384, size=(rows, job.tokens, 64), dtype=np.int32)
    arrays = {
        name: np.full(rows, value, np.int32)
        for name, value in {"lengths": job.tokens, "starts": 1, "sources": 0}.items()
    }
    arrays |= {"tokens": ids[..., 0].copy(), "top_ids": ids, "top_log_probs": np.full(ids.shape, -5, np.float32)}
    save_file(arrays | {"tail_mass": np.full(ids.shape[:2], 0.57, np.float32)}, folder / "shard-000000000.safetensors")
    record = {"format": 1, "vocabulary": "", "shards": [{"file": "shard-000000000.safetensors", "samples": rows}]}
    (folder / "dataset.json").write_text(json.dumps(record))
    return str(folder)


def compare(number: int, job: Job, card: Card, folder: Path, prepared: Any) -> tuple[Any, ...]:
    gpu, home = job.card or card_id(card.device), folder / f"home-{number}"
    given = [SPEC, *overrides(job, folder / job.shape / "config", STEPS[job.step]), "--gpu", gpu]
    verdict = launch("check", *given, home=home)[job.step]
    assert verdict["compiles"], verdict
    target, outputs = find_cards(gpu)[0].device, prepared.result()
    predicted = verdict["peak_mib"] - context_mib(target, 1)

    given = [SPEC, *overrides(job, folder / job.shape / "layer", STEPS[job.step]), "--gpu", gpu]
    task = launch("plan", *given, home=home)[job.step]
    outputs = outputs | {"calibrate": str(folder), "dataset": write_dataset(job, home.with_suffix(".data"))}
    plan = api.plan(gpu=gpu, rewrites=task["rewrites"], env={"XLA_FLAGS": task["env"].get("XLA_FLAGS", "")})
    environment, room = api.environment(plan) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, predicted
    if job.card:
        # Only this allocator keeps to its limit.
        room = (room_bytes(target, 1, {}) or 0) / MIB
        environment |= {"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(room / (card.device.memory_mib - 620))
    call = {
        "name": task["lane"],
        "settings": fill_outputs(task["settings"], outputs),
        "layers": getattr(random_model, job.shape)["layers"],
        "context": {name: task["rewrites"].get(f"lanes.{name}", "xla") for name in ("attention", "kernels")}
        | {"memory_bytes": room_bytes(target, 1, {})},
    }
    with card.share(1.15 * room + 1500):
        command, started = [sys.executable, str(HERE / "measured_lane.py"), json.dumps(call)], time.monotonic()
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    measured, ending = None, "out of memory" if "RESOURCE_EXHAUSTED" in result.stderr else result.stderr[-600:]
    if result.returncode == 0:
        measured, ending = round(json.loads(result.stdout.splitlines()[-1])["peak_bytes_in_use"] / MIB), "ran"
    settings = " ".join(f"{name}={value}" for name, value in job.settings.items())
    error = measured and f"{predicted / measured - 1:+.1%}"
    row = number, gpu, job.shape, job.step, job.tokens, settings, predicted, measured, error, verdict["fits"], ending
    print(*row, f"{time.monotonic() - started:.0f} s", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", type=int, default=range(len(JOBS)), help="numbers of jobs; by default all")
    parser.add_argument("--at-once", type=int, default=12)
    options, card = parser.parse_args(), Card()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as making:
        folder, prepared = Path(scratch), {}
        for seed, name in enumerate(("text", "other")):
            (folder / f"{name}.txt").write_text(random_model.made_up_text(seed, 200_000))
        for name in dict.fromkeys(JOBS[number].shape for number in options.jobs):
            random_model.write_config(folder / name / "config", **getattr(random_model, name))
            prepared[name] = making.submit(prepare, name, folder / name)
        with ThreadPoolExecutor(options.at_once) as pool:
            rows = [pool.submit(compare, n, JOBS[n], card, folder, prepared[JOBS[n].shape]) for n in options.jobs]
        for row in filter(None, (row.exception() for row in rows)):
            print("failed:", row)
        header = "job", "card", "shape", "step", "tokens", "settings", "predicted", "measured", "error", "fits", "run"
        print(table(header, (row.result() for row in rows if not row.exception())))


if __name__ == "__main__":
    main()
