"""Times whole jobs on a card, from empty caches, on random bfloat16 weights of a real model's shapes.

    side-by-side   llm-compressor's GPTQ and then configs/large.yaml, each from a Hugging Face folder to int4
    whole          configs/llama-1b.yaml: calibrate, quantize, refit, train and evaluate
    8b             configs/large.yaml on Llama-3.1-8B's shapes

Arguments that this script does not know go to `launch run`, as in `steps.quantize.with.bits=3`. It needs no network.
A task's host memory is that of all the run's processes, and its disk space that of the whole run beside its models.
With `--shape TINY` the jobs are small and run on CPU, to try the script.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from measuring import ROOT, launch_environment, measure_command, measure_launch
from shapes import random_model
from task_reports import TaskReports, gib, print_end_of
from vocabulary import merge_filler_tokens

SHAPES = ("TINY", "SMOLLM2_135M", "LLAMA_1B", "LLAMA_3B", "LLAMA_8B")
WHOLE_JOB = (
    "secrets=[]",
    "vars.train_samples=192",
    "vars.steps=20",
    "steps.dataset.with.mix_in=0",
    "steps.train.with.refit_samples=64",
    "steps.train.with.validations=1",
)
ON_CPU = ("--gpu=none", "resources.cpus=1", "resources.memory=null")
TINY_WHOLE_JOB = (
    "vars.train_samples=12",
    "vars.steps=2",
    "steps.train.with.batch_size=4",
    "steps.quantize.with.for_uzu=false",
    "steps.quantize.resources.cpus=1",
    "steps.dataset.resources.cpus=1",
)


class Mode(NamedTuple):
    spec: str
    shape: str


MODES = {
    "side-by-side": Mode("large.yaml", "LLAMA_1B"),
    "whole": Mode("llama-1b.yaml", "LLAMA_1B"),
    "8b": Mode("large.yaml", "LLAMA_8B"),
}


class Totals(NamedTuple):
    seconds: float
    host_mib: float


def model_folder(models: Path, shape: str) -> Path:
    """Writes the model unless it is there already."""
    if not (folder := models / shape.lower()).exists():
        started, partial = time.monotonic(), folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        random_model.write_large_model(partial, **getattr(random_model, shape))
        merge_filler_tokens(partial)
        written = time.monotonic()
        # Otherwise the first job to be timed would share the disk with these writes.
        os.sync()
        partial.rename(folder)
        print(f"Wrote {shape} in {written - started:.1f} s, and flushed it in {time.monotonic() - written:.1f} s")
    return folder


def empty_caches(folder: Path) -> dict[str, str]:
    """An environment in which every cache and temporary file is in this new folder."""
    (temporary := folder / "temporary").mkdir(parents=True)
    caches = ("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HF_HOME")
    places = {name: str(folder / name.lower()) for name in caches} | {"TMPDIR": str(temporary)}
    return launch_environment(folder) | places | {"HF_HUB_OFFLINE": "1"}


def read_libraries(peer_python: str | None) -> None:
    """Imports each side's libraries once, or whichever ran first would pay to read those that both use from disk."""
    ours = (
        "import lalamo, jax.experimental.pallas, optax; from launcher_jobs.inputs.library import transformers as load"
    )
    programs = [(sys.executable, f"{ours}; load().AutoTokenizer, load().LlamaConfig")]
    if peer_python:
        programs.append((peer_python, "import llmcompressor.modifiers.gptq, transformers.models.llama.modeling_llama"))
    for process in [subprocess.Popen([python, "-P", "-c", program]) for python, program in programs]:
        if process.wait():
            sys.exit(f"{process.args} failed")


def run_peer(python: str, model: Path, text: Path, samples: int, tokens: int, folder: Path) -> Totals | None:
    command = [python, ROOT / "benchmarks/peers/gptq.py", model, text, str(samples), str(tokens), folder / "model"]
    env, log = empty_caches(folder), folder / "log"
    with log.open("wb") as file:
        measured = measure_command(command, env, file, file)
    if measured.exit_status:
        print(f"GPTQ failed after {measured.seconds:.1f} s, with exit status {measured.exit_status}")
        print_end_of(log)
        return None
    largest_mib, device_mib = map(int, (folder / "model/peaks.txt").read_text().split())
    totals = Totals(measured.seconds, max(largest_mib, *measured.memory_mib.values()))
    print(f"GPTQ: {totals.seconds:.1f} s, host {gib(totals.host_mib)}, device {gib(device_mib)}")
    return totals


def predict(arguments: list[str], folder: Path) -> dict[str, dict[str, Any]]:
    """The verdicts of `launch check` by task id. It has caches of its own, so that the run's stay empty."""
    checked = measure_launch(["check", *arguments], empty_caches(folder))
    print(f"launch check: {checked.seconds:.1f} s, exit status {checked.exit_status}")
    return {task["id"]: task for task in checked.document.get("tasks", ())}


def run_job(arguments: list[str], folder: Path, options: argparse.Namespace) -> Totals | None:
    reports = TaskReports(folder / "run", predict(arguments, folder / "check") if options.check else {}, options.limit)
    env, log = empty_caches(folder / "run"), folder / "log"
    with log.open("wb") as file:
        measured = measure_launch(["run", *arguments], env, file, reports)
    totals = Totals(measured.seconds, reports.host_mib(measured))
    busy_seconds = sum((status.gpu_busy or 0) * status.seconds for status in reports.ended.values())
    has_busy = any(status.gpu_busy is not None for status in reports.ended.values())
    print(
        f"All: {measured.document.get('state', 'failed')} in {totals.seconds:.1f} s, "
        f"busy {f'{busy_seconds / totals.seconds:.0%}' if has_busy else '?'}, host {gib(totals.host_mib)}, "
        f"disk beside the models {gib(max(reports.disk_mib.values()))}"
    )
    if measured.exit_status and all(status.state.is_done for status in reports.ended.values()):
        print_end_of(log)
    return None if measured.exit_status else totals


def run_mode(name: str, model: Path, folder: Path, options: argparse.Namespace, overrides: list[str]) -> bool:
    """Returns whether everything ran to its end."""
    is_tiny, text = options.shape == "TINY", options.corpus / "wiki.valid.raw"
    samples, tokens = options.samples or (8 if is_tiny else 128), options.tokens or (64 if is_tiny else 2048)
    print(f"\n== {name}: {model.name}, {samples} sequences of {tokens} tokens")
    values = {"model": model, "data": text, "samples": samples, "tokens": tokens}
    arguments = [str(ROOT / "configs" / MODES[name].spec), *(f"vars.{key}={value}" for key, value in values.items())]
    if name == "whole":
        arguments += [f"vars.eval_data={options.corpus / 'wiki.test.raw'}", *WHOLE_JOB, *TINY_WHOLE_JOB * is_tiny]
    has_peer = name == "side-by-side" and not options.no_peer
    peer = run_peer(options.peer_python, model, text, samples, tokens, folder / "peer") if has_peer else None
    ours = run_job([*arguments, *ON_CPU * is_tiny, *overrides], folder, options)
    if peer and ours:
        print(f"Over GPTQ's: time {ours.seconds / peer.seconds:.2f}, host memory {ours.host_mib / peer.host_mib:.2f}")
    return ours is not None and (peer is not None or not has_peer)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", type=lambda text: text.split(","), help="one or more, joined by commas")
    parser.add_argument("--corpus", type=Path, required=True, help="a folder with wiki.valid.raw and wiki.test.raw")
    parser.add_argument("--shape", choices=SHAPES, help="in place of the mode's own")
    parser.add_argument("--samples", type=int, help="calibration sequences; 128 by default")
    parser.add_argument("--tokens", type=int, help="in each sequence; 2048 by default")
    parser.add_argument("--models", type=Path, help="a folder in which the random models are kept and found again")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in; MODE/run is a LAUNCH_HOME")
    parser.add_argument("--no-peer", action="store_true", help="leave GPTQ out")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with llmcompressor; by default this")
    parser.add_argument("--check", action="store_true", help="also print what `launch check` predicts")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="cancel a run that takes longer")
    options, overrides = parser.parse_known_args()
    options.corpus = options.corpus.resolve()
    if unknown := [name for name in options.modes if name not in MODES]:
        parser.error(f"there is no mode {unknown[0]!r}. Choose from {', '.join(MODES)}")
    if missing := [name for name in ("wiki.valid.raw", "wiki.test.raw") if not (options.corpus / name).is_file()]:
        parser.error(f"{options.corpus} has no {missing[0]}")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and each run must find an empty cache")
    needs_peer_here = "side-by-side" in options.modes and not options.no_peer and options.peer_python == sys.executable
    if needs_peer_here and not find_spec("llmcompressor"):
        print("This Python has no llmcompressor, so GPTQ is left out. Install it, or give --peer-python.")
        options.no_peer = True
    return options, overrides


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    options, overrides = parse_arguments()
    read_libraries(options.peer_python if "side-by-side" in options.modes and not options.no_peer else None)
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.modes:
            model = model_folder((options.models or Path(scratch)).resolve(), options.shape or MODES[name].shape)
            (folder := (options.keep or Path(scratch)).resolve() / name).mkdir(parents=True)
            outcomes.append(run_mode(name, model, folder, options, overrides))
            if not options.keep:
                shutil.rmtree(folder)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
