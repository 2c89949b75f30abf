"""Quantizes SmolLM2-135M-Instruct by the protocol of docs/figures.md, with our lanes and two peers, and scores all.

The peers are installed under .tools, each in its own environment. Times are of whole processes, one at a time. Every
model is loaded by lalamo and scored in float32 by the same code. Our later runs reuse the first one's sketch and model.
The folder also gets report.html, which plots each method's KL against its size.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from launcher.cli.render.text import table
from launcher.report.charts import Chart, Style
from launcher.report.page import page_templates
from launcher_jobs.formats import NumberFormat

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {"gptq": "llmcompressor==0.15.0", "autoround": "auto-round==0.16.1"}
# The text, and how many windows of 512 tokens to score.
TEXTS = {"wiki.test.raw": 32, "neko.ja.txt": 16}
STEPS = ("rtn", "quantize", "recalibrate", "dataset", "train", "eval_rtn", "eval_yaqa", "eval_qad")
# Our lanes run as under a T4's settings, in float32 like the peers.
OURS = {
    "ours": (["quantize"], []),
    # Formats are allotted by layer, to the size of the uniform format.
    "ours, allotted": (["quantize"], []),
    "ours, no rotation": (["quantize"], ["steps.quantize.with.hadamard=false"]),
    "nearest": (["rtn"], []),
    "ours, after QAD": (["quantize", "recalibrate", "dataset", "train"], []),
}
# The output block and the precision. This model's MLP has 3,072 outputs, so 768 cuts its factor as configs/large.yaml
# cuts a 1B Llama's, and 256 about as it cuts a 70B one's.
COMPACT = {
    "ours, output blocks of 768": (768, "float32"),
    "ours, output blocks of 256": (256, "float32"),
    "ours, bfloat16 sketch": (math.inf, "bfloat16"),
}
METHODS = (*PEERS, *OURS, *COMPACT)


def run_ours(steps: list[str], overrides: list[str], corpus: Path, folder: Path) -> dict[str, str]:
    """Returns each step's output."""
    overrides = [f"vars.corpus={corpus}", *overrides, *(f"steps.{step}=null" for step in STEPS if step not in steps)]
    command = [sys.executable, "-P", "-m", "launcher", "run", ROOT / "configs/wikitext.yaml", *overrides]
    printed = run([*command, "--gpu", "t4", "--json"], folder)
    return {task["step"]: task["output"] for task in json.loads(printed)["tasks"]}


def run(command: list[Any], folder: Path) -> bytes:
    env = os.environ | {"LAUNCH_HOME": str(folder / "home"), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout


def quantize(name: str, bits: int, changes: list[str], corpus: Path, folder: Path) -> dict[str, Any]:
    size = NumberFormat(bits).bits_per_weight
    format = [f"steps.{step}.with.bits={bits}" for step in ("rtn", "quantize")]
    if name == "ours, allotted":
        format = [f"steps.quantize.with.bits_per_weight={size}"]
    if name in PEERS:
        sys.path.append(str(ROOT / "tests/support"))
        import environments

        script, output = ROOT / "benchmarks/peers/quantize.py", folder / f"{name}-{bits}"
        python = environments.built(name, sys.executable, [PEERS[name]])
        started = time.monotonic()
        run([python, "-P", script, name, MODEL, corpus / "wiki.valid.raw", "128", "256", output, str(bits)], folder)
    elif name in COMPACT:
        from compact_sketches import write_compact

        calibration, compact = Path(run_ours([], changes, corpus, folder)["calibrate"]), folder / name.split(", ")[1]
        if not compact.exists():
            write_compact(calibration, compact, *COMPACT[name])
        started = time.monotonic()
        overrides = [*format, *changes, f"steps.quantize.with.sketch={compact}"]
        output = Path(run_ours(["quantize"], overrides, corpus, folder)["quantize"])
    else:
        (steps, overrides), started = OURS[name], time.monotonic()
        output = Path(run_ours(steps, [*format, *overrides, *changes], corpus, folder)[steps[-1]])
    return {"method": name, "bits_per_weight": size, "model": str(output), "seconds": round(time.monotonic() - started)}


def score(results: dict[str, Any], text: Path) -> None:
    """The original's hidden states are computed once, which the eval lane would do for each model."""
    import lalamo  # noqa: F401 (it has to come before jax)
    import numpy as np
    from lalamo.modules import embedding

    from launcher.hooks._launch_hooks import for_lalamo
    from launcher.lane import Context
    from launcher_jobs.model.loading import load_model
    from launcher_jobs.model.placement import on_devices
    from launcher_jobs.model.scoring import token_scores
    from launcher_jobs.runtime.mesh import put_batch

    for_lalamo._activation_dtype("float32", embedding)
    model, context = load_model(MODEL), Context(output=Path())
    original = on_devices(model, context)
    ids = model.token_codec.encode_text(text.read_text(encoding="utf-8"))[: TEXTS[text.name] * 512]
    batches = [put_batch(original.sharding, rows, 2) for rows in np.array(ids, np.int32).reshape(-1, 2, 512)]
    expected = list(map(original.hidden_states, batches))
    for result in results.values():
        network = on_devices(load_model(Path(result["model"])), context)
        totals = np.zeros(3)
        for tokens, hidden in zip(batches, expected, strict=True):
            both = hidden, network.hidden_states(tokens)
            scores = token_scores([original.embeddings, network.embeddings], both, tokens)
            totals += [np.asarray(each)[:, :-1].sum() for each in (scores.kl, scores.loss, scores.original_loss)]
        kl, loss, original_loss = (totals / (TEXTS[text.name] * 511)).tolist()
        result[text.name] = {"kl": kl, "perplexity": math.exp(loss), "original": math.exp(original_loss)}


def plot(results: dict[str, Any]) -> str:
    """A page with a chart for each text, drawn as in `launch report`."""
    charts = []
    for text in TEXTS:
        series = defaultdict(list)
        for result in sorted(results.values(), key=lambda result: result["bits_per_weight"]):
            series[result["method"]].append((result["bits_per_weight"], result[text]["kl"]))
        charts.append(Chart(f"KL against size, on {text}", "bits per weight", series, Style.DOTS_AND_MEANS))
    page = (
        '{% import "figures.html" as figures %}<!doctype html><meta charset="utf-8"><title>KL against size</title>'
        '<style>{% include "page.css" %}</style>{% for chart in charts %}{{ figures.chart(chart) }}{% endfor %}'
    )
    return page_templates().from_string(page).render(charts=charts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help=f"a folder with wiki.valid.raw, {' and '.join(TEXTS)}")
    parser.add_argument("folder", type=Path, help="for the models; what an earlier run left here is not done again")
    parser.add_argument("--only", action="append", choices=METHODS, help="make only this model; may be repeated")
    parser.add_argument("--bits", type=int, choices=(2, 3, 4, 8), default=4, help="of each code; the default is 4")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of configs/wikitext.yaml")
    options = parser.parse_args()
    corpus, folder = options.corpus.absolute(), options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    for name in options.only or METHODS:
        if (label := f"{options.bits} bits, {name}") not in results:
            results[label] = quantize(name, options.bits, options.set, corpus, folder)
            record.write_text(json.dumps(results, indent=2))
    for text in TEXTS:
        if unscored := {name: result for name, result in results.items() if text not in result}:
            score(unscored, corpus / text)
            record.write_text(json.dumps(results, indent=2))
    english, japanese = TEXTS
    rows = [
        (name, each["seconds"], each[english]["kl"], each[english]["perplexity"], each[japanese]["kl"])
        for name, each in results.items()
    ]
    print(table(("method", "seconds", "KL", "perplexity", "KL in Japanese"), rows))
    print(f"The original's perplexity is {next(iter(results.values()))[english]['original']:.2f}.")
    (folder / "report.html").write_text(plot(results), encoding="utf-8")


if __name__ == "__main__":
    main()
