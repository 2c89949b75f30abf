"""Runs each lane that computes, on all of this process's devices: `every_lane.py MODEL DATA [REFERENCE]`.

It is a step's command. Each lane's output is a folder in the step's, and `lanes.json` has their metrics. With the
output of another such step as REFERENCE, every lane takes its inputs from there, so that no difference is passed on.
One process does it all, because importing and compiling take most of the time.
"""

import json
import os
import sys
from pathlib import Path

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax

from launcher.lane import Context
from launcher.plugins import load_lane


def steps(model, data, inputs, output):
    # Twelve sequences are a batch of eight and a short one, which leaves some of eight devices without a row.
    sizes = {"samples": 12, "tokens": 32, "batch_size": 8}
    text = {"data": data / "train.txt", **sizes}
    student = {"model": inputs / "quantize", "data": inputs / "dataset", "batch_size": 8, "microbatch_size": 8}
    scoring = {"original": model, "data": data / "test.txt", **sizes}
    return {
        "calibrate": ("yaqa.calibrate", {"model": model, **text}),
        "quantize": ("quantize", {"model": model, "sketch": inputs / "calibrate"}),
        "yaqa": ("yaqa.quantize", {"model": model, **text, "keep_sketch": True}),
        "rollouts": ("qad.dataset", {"model": model, "data": data / "prompts.jsonl", **sizes}),
        "dataset": ("qad.dataset", {"model": model, **text, "samples": 48}),
        "refit": ("qad.train", {**student, "original": model, "sketch": inputs / "calibrate", "steps": 0}),
        "train": ("qad.train", {**student, "steps": 3}),
        "eval": ("eval", {"model": inputs / "quantize", **scoring}),
        "eval_yaqa": ("eval", {"model": output / "yaqa", **scoring}),
    }


def main(model, data, reference=None):
    output, metrics = Path(os.environ["LAUNCH_OUTPUT"]), {"devices": jax.device_count()}
    parallel = "data" if jax.device_count() > 1 else "replicated"
    for name, (lane_name, given) in steps(model, data, reference or output, output).items():
        lane = load_lane(lane_name)
        (output / name).mkdir()
        metrics[name] = lane.run(lane.prepare(lane.settings(**given)), Context(output=output / name, parallel=parallel))
    (output / "lanes.json").write_text(json.dumps(metrics, default=float))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
