"""Runs configs/qad.yaml from an empty cache and then again, and prints its time, memory and held-out KL.

With --seeds it does so once for each seed, and ends with the mean and the spread of each evaluation's KL.
Arguments that this script does not know go to `launch run`, as in `--gpu t4:2 --parallel tensor`.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

from measuring import ROOT, Measured, launch_environment, measure_launch

from launcher.cli.render.text import table


def measure(arguments: list[str], home: Path) -> Measured:
    measured = measure_launch(["run", str(ROOT / "configs/qad.yaml"), *arguments], launch_environment(home))
    if measured.exit_status:
        sys.exit(measured.exit_status)
    return measured


def show(first: Measured, second: Measured) -> None:
    rows, targets = [], defaultdict(list)
    for task in first.document["tasks"]:
        started, finished, metrics = task["started"], task["finished"], task["metrics"]
        peak = first.peak_mib(task)
        scores = [metrics.get(name) for name in ("kl", "kl_se", "perplexity", "top1_agreement", "activations")]
        rows.append((task["id"], round(finished - started), round(peak), *scores))
        targets[task["target"]].append(task["id"])
    rows.append(("all", round(first.seconds), round(max(first.memory_mib.values())), *[None] * 5))
    print(table(("task", "seconds", "peak MiB", "kl", "its error", "perplexity", "top-1", "activations"), rows))
    for target, tasks in targets.items():
        print(f"On {target}: {', '.join(tasks)}")
    cached = sum(task["state"] == "cached" for task in second.document["tasks"])
    print(f"Again: {second.seconds:.1f} s, {cached} of {len(second.document['tasks'])} tasks cached")


def show_spread(runs: list[Measured]) -> None:
    figures = defaultdict(list)
    for run in runs:
        kl = {task["id"]: task["metrics"]["kl"] for task in run.document["tasks"] if "kl" in task["metrics"]}
        for name, value in (kl | {"QAD over YAQA": kl["eval_qad"] / kl["eval_yaqa"], "seconds": run.seconds}).items():
            figures[name].append(value)
    header = "", "mean", "standard deviation", *(f"seed {seed}" for seed in range(len(runs)))
    print(table(header, [(name, fmean(values), stdev(values), *values) for name, values in figures.items()]))


def seed_overrides(seed: int) -> list[str]:
    """Seed 0 is the spec as it stands, where the data set has another seed than calibration."""
    seeds = {"calibrate": 2 * seed, "dataset": 2 * seed + 1, "train": seed}
    return [f"steps.{step}.with.seed={value}" for step, value in seeds.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="of SmolLM2's shapes, where there is no hub")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the run in")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run it with")
    options, arguments = parser.parse_known_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and the first run must find an empty cache")
    with tempfile.TemporaryDirectory() as scratch:
        if options.random_weights:
            sys.path.append(str(ROOT / "tests/support"))
            from random_model import SMOLLM2_135M, write_random_model

            arguments.append(f"vars.model={write_random_model(Path(scratch, 'model'), **SMOLLM2_135M)}")
        runs = []
        for seed in range(options.seeds):
            seeded, home = [*seed_overrides(seed), *arguments], (options.keep or Path(scratch)) / f"seed-{seed}"
            runs.append(measure(seeded, home))
            show(runs[-1], measure(seeded, home))
        if len(runs) > 1:
            show_spread(runs)


if __name__ == "__main__":
    main()
