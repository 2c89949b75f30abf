"""Compiles each lane for 1, 2, 4 and 8 H100s, and prints the memory and the FLOPs of its main functions on one card.

Nothing is run, and no card is needed, only the CUDA compiler of `launch check`. Every number of cards gets the same
batch of sequences. FLOPs are those of one call, from XLA's cost analysis of the compiled program. That counts a loop's
body once and leaves out custom kernels, such as cuDNN's attention, so they are for comparing numbers of cards.
Arguments that this script does not know are overrides of its spec, as in `steps.calibrate.with.output_block=4096`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from measuring import ROOT
from shapes import random_model

from launcher.backends.registry import choose_backend
from launcher.base.files import write_json
from launcher.check.rehearsing import Request, _environment, request_for, why_estimated
from launcher.cli.render.text import table
from launcher.control.planning import plan_spec
from launcher.control.requests import JobRequest
from launcher.hardware.target import GpuRequest
from launcher.spec.schema import Parallel

STEPS = ("calibrate", "quantize", "yaqa", "dataset", "rollouts", "refit", "train", "eval")
SEQUENCES, SAMPLES = 8, 128
# A function with less than this share of its lane's FLOPs is not listed.
LEAST_SHARE = 0.02
# FLOPs fall as they should if each card has at most this many times its even share.
MOST_EXCESS = 1.5


class Program(NamedTuple):
    name: str
    flops: float
    bytes: int
    cards: int


class Compiled(NamedTuple):
    """A function has a program for each of its shapes. Their FLOPs are added up, and the most memory is taken."""

    peak_bytes: int
    programs: list[Program]

    def flops(self, name: str | None = None) -> float:
        return sum(program.flops for program in self.programs if name in (None, program.name))

    def most(self, field: str, name: str) -> int:
        return max((getattr(program, field) for program in self.programs if program.name == name), default=0)


def write_spec(folder: Path, shape: dict[str, Any], tokens: int) -> Path:
    model = str(random_model.write_config(folder / "model", **shape))
    (text := folder / "text.txt").write_text(random_model.made_up_text(0, SAMPLES * tokens))
    reading = {"data": str(text), "samples": SAMPLES, "tokens": tokens, "batch_size": SEQUENCES}
    student = {"model": "${output:quantize}", "data": "${output:dataset}"}
    student |= {"batch_size": SEQUENCES, "microbatch_size": SEQUENCES}
    steps = {
        "calibrate": ("yaqa.calibrate", {"model": model, **reading}),
        "quantize": ("quantize", {"model": model, "sketch": "${output:calibrate}"}),
        "yaqa": ("yaqa.quantize", {"model": model, **reading}),
        "dataset": ("qad.dataset", {"model": model, **reading}),
        "rollouts": ("qad.dataset", {"model": model, **reading, "data": "builtin:prompts"}),
        "refit": ("qad.train", {**student, "original": model, "sketch": "${output:calibrate}", "steps": 0}),
        "train": ("qad.train", student),
        "eval": ("eval", {"model": "${output:quantize}", "original": model, **reading, "data": "builtin:heldout"}),
    }
    spec = {"steps": {step: {"lane": lane, "with": settings} for step, (lane, settings) in steps.items()}}
    (path := folder / "spec.yaml").write_text(json.dumps(spec))
    return path


def requests_for(job_request: JobRequest, cards: int) -> dict[str, Request]:
    """By step, what `launch check` would rehearse."""
    job = plan_spec(job_request, choose_backend("local"), GpuRequest.parse(f"h100:{cards}"), to_run=False)
    if reason := next(filter(None, (why_estimated(planned.plan.target) for planned in job.tasks)), None):
        sys.exit(f"Cannot compile for an H100. {reason}")
    tasks = {planned.task.id: planned.task for planned in job.tasks}
    return {each.task.step: request_for(each.task, each.plan, tasks, {}) for each in job.tasks}


def compile_step(request: Request) -> Compiled | None:
    with tempfile.TemporaryDirectory() as scratch:
        write_json(call := Path(scratch, "call.json"), request.call)
        command = [sys.executable, ROOT / "benchmarks/program_costs.py", call]
        child = subprocess.run(command, env=_environment(request), capture_output=True, text=True)
    if child.returncode:
        print(f"{request.task.step} on {request.plan.target} failed:\n{child.stderr[-2000:]}", file=sys.stderr)
        return None
    peak_bytes, programs = json.loads(child.stdout.splitlines()[-1])
    return Compiled(peak_bytes, [Program(*program) for program in programs])


def show(step: str, by_cards: dict[int, Compiled]) -> None:
    def row(label: str, values: list[float], note: str = "") -> list[object]:
        return [label, *values, values[0] / values[-1] if values[-1] else None, note]

    (fewest, first), *_, (most, last) = by_cards.items()
    layouts = by_cards.values()
    rows = [row("peak GiB", [each.peak_bytes / 2**30 for each in layouts])]
    for name in dict.fromkeys(program.name for each in layouts for program in each.programs):
        if any(each.flops(name) > LEAST_SHARE * each.flops() for each in layouts):
            note = "" if last.flops(name) * most <= MOST_EXCESS * first.flops(name) * fewest else "does not fall evenly"
            if last.most("cards", name) == 1:
                note = "runs on one card at a time"
            rows.append(row(f"{name}, GFLOP", [each.flops(name) / 1e9 for each in layouts], note))
            rows.append(row(f"{name}, GiB", [each.most("bytes", name) / 2**30 for each in layouts]))
    header = [step, *(f"h100:{cards}" for cards in by_cards), f"{fewest} over {most}", ""]
    print(f"\n{table(header, rows)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=("TINY", "SMOLLM2_135M", "LLAMA_1B", "LLAMA_8B"), default="LLAMA_1B")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--step", action="append", choices=STEPS, help="by default all")
    parser.add_argument("--cards", type=lambda text: sorted(set(map(int, text.split(",")))), default=[1, 2, 4, 8])
    parser.add_argument("--parallel", type=Parallel, choices=list(Parallel), default=Parallel("data"))
    parser.add_argument("--at-once", type=int, default=2, help="compilers; each takes about a GiB")
    options, overrides = parser.parse_known_args()
    if len(options.cards) < 2:
        parser.error("--cards needs two or more numbers to compare, as in 1,8")
    print(f"On each card, for {SEQUENCES} sequences of {options.tokens} tokens. Compiled for H100s, and not run.")
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        spec = write_spec(Path(scratch), getattr(random_model, options.shape), options.tokens)
        job_request = JobRequest(spec=spec, overrides=overrides, parallel=options.parallel)
        requests = {cards: requests_for(job_request, cards) for cards in options.cards}
        compiling = {
            step: {cards: pool.submit(compile_step, by_step[step]) for cards, by_step in requests.items()}
            for step in options.step or STEPS
        }
        for step, futures in compiling.items():
            by_cards = {cards: compiled for cards, future in futures.items() if (compiled := future.result())}
            has_failed |= len(by_cards) < len(futures)
            if len(by_cards) > 1:
                show(step, by_cards)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
