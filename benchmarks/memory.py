"""Runs configs/qad.yaml on a tiny model with some data and with ten times as much, and prints each lane's peak memory.

The model is tiny so that the data would show, if it were held.
"""

import sys
import tempfile
from pathlib import Path

from main_job import measure
from measuring import ROOT

from launcher.cli.render.text import table

sys.path.append(str(ROOT / "tests/support"))
from random_model import TINY, made_up_text, write_random_model

SAMPLES, TOKENS = 256, 128


def peaks(folder: Path, samples: int) -> dict[str, float]:
    for seed, name in enumerate(("data", "eval_data"), start=1):
        (folder / f"{name}.txt").write_text(made_up_text(seed, samples * TOKENS))
    values = {"model": folder / "model", "data": folder / "data.txt", "eval_data": folder / "eval_data.txt"}
    values |= {"samples": samples, "train_samples": samples, "tokens": TOKENS, "steps": samples // 4}
    arguments = [f"vars.{name}={value}" for name, value in values.items()]
    arguments += ["steps.dataset.with.mix_in=0"]
    arguments += [f"steps.eval_qad.with.samples={samples}", f"steps.eval_qad.with.tokens={TOKENS}"]
    arguments += [f"steps.{step}=null" for step in ("rtn", "eval_rtn", "eval_yaqa")]
    # One task at a time.
    arguments += ["steps.dataset.needs=[quantize]", "--gpu", "t4"]
    measured = measure(arguments, folder / f"home-{samples}")
    return {task["id"]: measured.peak_mib(task) for task in measured.document["tasks"]}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_random_model(Path(scratch, "model"), **TINY)
        some, more = (peaks(Path(scratch), samples) for samples in (SAMPLES, 10 * SAMPLES))
    rows = [(task, round(some[task]), round(more[task]), f"{more[task] / some[task] - 1:+.1%}") for task in some]
    print(table(("task", f"MiB at {SAMPLES} sequences", "at ten times", "change"), rows))


if __name__ == "__main__":
    main()
