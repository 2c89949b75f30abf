"""Makes GGUFs of SmolLM2-135M-Instruct with configs/gguf.yaml and with llama.cpp, and scores all with llama-perplexity.

Both sides calibrate on the first 128 windows of 256 tokens of wiki.valid.raw, and keep the embedding in F16, so that
files of one type have one size. llama.cpp is installed from conda-forge under .tools. Last, ours answer a question.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from launcher.cli.render.text import table
from launcher_jobs.targets import GGUF_TYPES

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and which river runs through it?"
_FIGURES = {
    "kl": r"Mean +KLD: +([\d.]+)",
    "kl_error": r"Mean +KLD: +[\d.]+ ± +([\d.]+)",
    "same_top": r"Same top p: +([\d.]+)",
    "perplexity": r"Mean PPL\(Q\) +: +([\d.]+)",
}


class Bench:
    """Runs both sides in one folder. A file that is there already is not made again."""

    def __init__(self, corpus: Path, folder: Path) -> None:
        sys.path.append(str(ROOT / "tests/support"))
        import environments

        self.programs = environments.llama_cpp() or sys.exit("Install micromamba, with which llama.cpp is installed.")
        self.corpus, self.folder, self.threads = corpus, folder, str(len(os.sched_getaffinity(0)))

    def llama(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(part) for part in (self.programs / f"llama-{program}", *arguments)]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        return result if result.returncode == 0 else sys.exit(result.stderr)

    def launch(self, spec: Path, *overrides: str) -> Path:
        command = [sys.executable, "-P", "-m", "launcher", "run", spec, *overrides, "--gpu", "t4", "--json"]
        env = os.environ | {"LAUNCH_HOME": str(self.folder / "home"), "CUDA_VISIBLE_DEVICES": ""}
        tasks = json.loads(subprocess.check_output(command, cwd=self.folder, env=env))["tasks"]
        return next(Path(task["output"], "model.gguf") for task in tasks if task["step"] == "export")

    def made(self, name: str, program: str, before: list[object], after: list[object]) -> Path:
        """The file that a program writes, whose path goes between these arguments."""
        if not (path := self.folder / name).exists():
            self.llama(program, *before, unfinished := path.with_stem("unfinished"), *after)
            unfinished.rename(path)
        return path

    def unquantized(self) -> Path:
        if not (path := self.folder / "f16.gguf").exists():
            step = {"lane": "export", "with": {"model": MODEL, "target": "gguf"}, "resources": {"cpu_fallback": True}}
            (spec := self.folder / "f16.yaml").write_text(json.dumps({"steps": {"export": step}}))
            path.hardlink_to(self.launch(spec))
        return path

    def theirs(self, type: str) -> Path:
        """A type of ours is used for every matrix. llama.cpp's recipes, such as q4_k_m, mix types."""
        text = ["-f", self.corpus / "wiki.valid.raw", "-c", 256, "-b", 256, "--chunks", 128, "--no-ppl"]
        matrix = self.made("imatrix.gguf", "imatrix", ["-m", self.unquantized(), *text, "-t", self.threads, "-o"], [])
        options = [*["--pure"] * (type in GGUF_TYPES), "--imatrix", matrix, "--token-embedding-type", "f16"]
        return self.made(f"{type}.gguf", "quantize", [*options, self.unquantized()], [type, self.threads])

    def ours(self, type: str, overrides: list[str]) -> Path:
        data = [f"vars.data={self.corpus}/wiki.valid.raw", "vars.samples=128", "vars.tokens=256"]
        unscored = ["steps.eval_yaqa=null", "steps.export.with.evaluation=null"]
        return self.launch(ROOT / "configs/gguf.yaml", f"vars.type={type}", *data, *unscored, *overrides)

    def score(self, model: Path) -> dict[str, Any]:
        text = ["-f", self.corpus / "wiki.test.raw", "-c", 512, "-b", 512, "--chunks", 16, "-t", self.threads]
        logits = self.made("f16.logits", "perplexity", ["-m", self.unquantized(), *text, "--kl-divergence-base"], [])
        result = self.llama("perplexity", "-m", model, *text, "--kl-divergence-base", logits, "--kl-divergence")
        found = {name: re.findall(pattern, result.stdout + result.stderr) for name, pattern in _FIGURES.items()}
        return {"file": str(model), "mb": model.stat().st_size / 1e6} | {name: float(found[name][0]) for name in found}

    def answer(self, model: str) -> str:
        """With the file's own chat template. It ends early only at one of the file's stop tokens."""
        chat = ["--jinja", "--single-turn", "-p", QUESTION, "--temp", 0, "-n", 200]
        return self.llama("completion", "-m", model, *chat, "-t", self.threads).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with wiki.valid.raw and wiki.test.raw")
    parser.add_argument("folder", type=Path, help="for the models; what an earlier run left here is not done again")
    parser.add_argument("--types", nargs="*", default=["q4_0", "iq4_nl", "q4_1"], choices=GGUF_TYPES)
    parser.add_argument("--recipes", nargs="*", default=["q4_k_m"], help="for llama.cpp alone")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of configs/gguf.yaml")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    bench, record = Bench(options.corpus.absolute(), options.folder.absolute()), options.folder / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    models = [(type, side) for type in options.types for side in ("llama.cpp", "ours")]
    rows = []
    for type, side in (*models, *((recipe, "llama.cpp") for recipe in options.recipes)):
        if (name := f"{type}, {side}") not in results:
            started = time.monotonic()
            model = bench.ours(type, options.set) if side == "ours" else bench.theirs(type)
            results[name] = {"seconds": round(time.monotonic() - started), **bench.score(model)}
            record.write_text(json.dumps(results, indent=2))
        each, peer = results[name], results[f"{type}, llama.cpp"]
        figures = (each[key] for key in ("mb", "kl", "kl_error", "same_top", "perplexity", "seconds"))
        rows.append((name, *figures, each["kl"] / peer["kl"]))
    print(table(("model", "MB", "KL", "error", "same top %", "perplexity", "seconds", "KL over llama.cpp's"), rows))
    print("The first model of each side pays for its calibration.")
    for type in options.types:
        print(f"\nOur {type}:\n{bench.answer(results[f'{type}, ours']['file'])}")


if __name__ == "__main__":
    main()
