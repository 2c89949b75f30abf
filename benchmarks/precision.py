"""Shows what bfloat16 and the card's kernels cost in quality, on weights that were really trained.

It trains a small Llama on wiki.valid.raw, and quantizes it with YAQA in two ways: as the rules choose for the card, and
with float32 activations, no TF32, and XLA's attention and rounding. Both results are scored in float32 on
wiki.test.raw. Each way is run with several seeds, so that the noise can be seen, and rounding to nearest gives the
scale. The lanes run side by side on one card.

It exits with 1 if the mean KLs are more than 5% apart. Arguments that it does not know go to `launch run`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from measuring import ROOT, launch_environment, measure_launch
from shapes import random_model

from launcher.cli.render.text import table

SMALL = {"vocabulary": 2048, "hidden": 512, "mlp": 1536, "layers": 6, "heads": 8, "groups": 4}
TOKENS, BATCH_SIZE = 256, 16
BAR = 0.05
# Of the card's memory, for all the lanes together.
MEMORY_SHARE = 0.6
CHOSEN, FLOAT32, NEAREST = "as the rules choose", "float32", "rounded to nearest"
IN_FLOAT32 = {
    "rewrites": {"lalamo.activation_dtype": "float32", "lalamo.attention": "xla"},
    "rules": {"disable": ["fused-attention", "rounding-kernel"]},
    # Otherwise a card multiplies float32 matrices in TF32.
    "env": {"JAX_DEFAULT_MATMUL_PRECISION": "highest"},
}

type Step = dict[str, Any]


class Result(NamedTuple):
    path: str
    seed: int | None
    activations: str
    attention: str
    kernels: str
    kl: float
    perplexity: float
    original_perplexity: float


class Failed(Exception):
    pass


class Trial:
    """Runs each lane as a run of its own. All share one cache of results and of compiled programs."""

    def __init__(self, folder: Path, options: argparse.Namespace, overrides: list[str], at_once: int) -> None:
        self._folder, self._options, self._overrides, self._at_once = folder, options, overrides, at_once
        self._started = time.monotonic()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:3.0f} s] {text}", flush=True)

    def run(self, label: str, step: Step) -> dict[str, Any]:
        """Returns the task's JSON document."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        resources = {"gpu": "h100", "cpu_fallback": True} if self._options.tiny else {"gpu": "any"}
        (spec := folder / "spec.yaml").write_text(json.dumps({"resources": resources, "steps": {"step": step}}))
        # With a folder of locks each, the runs do not wait for one another's card.
        fraction = f"{MEMORY_SHARE / self._at_once:.3f}"
        own = {"LAUNCH_GPU_LOCKS": str(folder), "XLA_PYTHON_CLIENT_MEM_FRACTION": fraction}
        env = launch_environment(self._folder / "home") | own
        with (log := folder / "log").open("wb") as file:
            measured = measure_launch(["run", str(spec), *self._overrides], env, file)
        if measured.exit_status:
            self.say(f"{label}: {step['lane']} failed:\n{log.read_text()[-3000:]}")
            raise Failed
        (task,) = measured.document["tasks"]
        kl = f", KL {task['metrics']['kl']:.5g}" if "kl" in task["metrics"] else ""
        self.say(f"{label}: {step['lane']} {task['state']} in {measured.seconds:.0f} s{kl}")
        return task

    def _text(self, name: str) -> dict[str, object]:
        sizes = {"samples": 16 if self._options.tiny else 512, "tokens": TOKENS, "batch_size": BATCH_SIZE}
        return {"data": str(self._options.corpus / name), **sizes}

    def _quantize(self, label: str, path: str, seed: int | None, model: str) -> dict[str, Any]:
        if path == NEAREST:
            return self.run(label, {"lane": "quantize", "with": {"model": model, "method": "rtn"}})
        way = IN_FLOAT32 if path == FLOAT32 else {}
        sketching = {"model": model, "seed": seed, **self._text("wiki.valid.raw")}
        if not self._options.stored_sketch:
            return self.run(label, {"lane": "yaqa.quantize", "with": sketching, **way})
        sketch = self.run(label, {"lane": "yaqa.calibrate", "with": sketching, **way})["output"]
        return self.run(label, {"lane": "quantize", "with": {"model": model, "sketch": sketch}, **way})

    def result(self, path: str, seed: int | None, model: str) -> Result:
        label = path if seed is None else f"{path}, seed {seed}"
        quantized = self._quantize(label, path, seed, model)
        scoring = {"model": quantized["output"], "original": model, **self._text("wiki.test.raw")}
        scores = self.run(label, {"lane": "eval", "with": scoring, **IN_FLOAT32})["metrics"]
        assert quantized["state"] == "succeeded" and scores["activations"] == "float32", (quantized, scores)
        defaults = {"lalamo.activation_dtype": "bfloat16", "lanes.attention": "xla", "lanes.kernels": "xla"}
        used = ["" if path == NEAREST else quantized["rewrites"].get(name, value) for name, value in defaults.items()]
        return Result(path, seed, *used, scores["kl"], scores["perplexity"], scores["original_perplexity"])


def train(model: Path, options: argparse.Namespace) -> None:
    shape = json.dumps(random_model.TINY if options.tiny else SMALL)
    arguments = [options.corpus / "wiki.valid.raw", model, shape, str(options.seconds)]
    if status := subprocess.call([options.torch_python, ROOT / "benchmarks/small_llama.py", *arguments]):
        sys.exit(status)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, required=True, help="a folder with wiki.valid.raw and wiki.test.raw")
    parser.add_argument("--seconds", type=float, default=15, help="to train for, at most")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--stored-sketch", action="store_true", help="use yaqa.calibrate and then quantize")
    parser.add_argument("--model", type=Path, help="a folder in which the trained model is kept and found again")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch; by default this")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and little text, on CPU, to try the script")
    options, overrides = parser.parse_known_args()
    options.corpus = options.corpus.resolve()
    if missing := [name for name in ("wiki.valid.raw", "wiki.test.raw") if not (options.corpus / name).is_file()]:
        parser.error(f"{options.corpus} has no {missing[0]}")
    return options, overrides


def main() -> None:
    options, overrides = parse_arguments()
    # Rounding to nearest ends early, so its evaluation compiles the programs that the others need.
    jobs = [(NEAREST, None), *((path, seed) for seed in range(options.seeds) for path in (CHOSEN, FLOAT32))]
    at_once = 1 if options.tiny else len(jobs)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(at_once) as pool:
        trial = Trial(Path(scratch), options, overrides, at_once)
        if not (model := (options.model or Path(scratch, "model")).resolve()).exists():
            train(model, options)
        importing = {"lane": "model.import", "with": {"model": str(model)}, "resources": {"gpu": "none"}}
        try:
            imported = trial.run("the trained model", importing)["output"]
            runs = [pool.submit(trial.result, *job, imported) for job in jobs]
            results = [run.result() for run in runs]
        except Failed:
            sys.exit(1)
    print(table(Result._fields, sorted(results, key=lambda result: result.path)))
    chosen, reference = ([result.kl for result in results if result.path == path] for path in (CHOSEN, FLOAT32))
    if options.seeds > 1:
        print(f"Seeds differ by up to {max(max(kls) / min(kls) - 1 for kls in (chosen, reference)):.1%}")
    ratio = mean(chosen) / mean(reference)
    trial.say(f"KL {CHOSEN}, over that in float32: {ratio:.3f}")
    sys.exit(abs(ratio - 1) > BAR)


if __name__ == "__main__":
    main()
