"""Runs configs/qad.yaml from an empty cache and then again, and prints its time, memory and held-out KL.

Arguments that this script does not know go to `launch run`, as in `--gpu t4:2 --parallel tensor`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from launcher.cli.render.text import table

ROOT = Path(__file__).parent.parent
SAMPLE_SECONDS = 0.2


class Measured(NamedTuple):
    document: dict[str, Any]
    seconds: float
    # The resident memory of all the run's processes together, by the time at which it was read.
    memory_mib: dict[float, float]

    def peak_mib(self, task: dict[str, Any]) -> float:
        return max(
            (mib for when, mib in self.memory_mib.items() if task["started"] <= when <= task["finished"]), default=0
        )


def resident_mib(root: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total / 2**20


def measure(arguments: list[str], home: Path) -> Measured:
    command = [sys.executable, "-P", "-m", "launcher", "run", str(ROOT / "configs/qad.yaml"), *arguments, "--json"]
    memory, started = {}, time.monotonic()
    with tempfile.TemporaryFile() as output:
        launch = psutil.Popen(command, env=os.environ | {"LAUNCH_HOME": str(home)}, stdout=output)
        while launch.poll() is None:
            memory[time.time()] = resident_mib(launch)
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                launch.wait(SAMPLE_SECONDS)
        if launch.returncode:
            sys.exit(launch.returncode)
        output.seek(0)
        return Measured(json.load(output), time.monotonic() - started, memory)


def show(first: Measured, second: Measured) -> None:
    rows, targets = [], defaultdict(list)
    for task in first.document["tasks"]:
        started, finished, metrics = task["started"], task["finished"], task["metrics"]
        peak = first.peak_mib(task)
        scores = [metrics.get(name) for name in ("kl", "perplexity", "top1_agreement", "activations")]
        rows.append((task["id"], round(finished - started), round(peak), *scores))
        targets[task["target"]].append(task["id"])
    rows.append(("all", round(first.seconds), round(max(first.memory_mib.values())), *[None] * 4))
    print(table(("task", "seconds", "peak MiB", "kl", "perplexity", "top-1", "activations"), rows))
    for target, tasks in targets.items():
        print(f"On {target}: {', '.join(tasks)}")
    cached = sum(task["state"] == "cached" for task in second.document["tasks"])
    print(f"Again: {second.seconds:.1f} s, {cached} of {len(second.document['tasks'])} tasks cached")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="of SmolLM2's shapes, where there is no hub")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the run in")
    options, arguments = parser.parse_known_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and the first run must find an empty cache")
    with tempfile.TemporaryDirectory() as scratch:
        if options.random_weights:
            sys.path.append(str(ROOT / "tests/support"))
            from random_model import SMOLLM2_135M, write_random_model

            arguments.append(f"vars.model={write_random_model(Path(scratch, 'model'), **SMOLLM2_135M)}")
        home = options.keep or Path(scratch, "home")
        show(measure(arguments, home), measure(arguments, home))


if __name__ == "__main__":
    main()
