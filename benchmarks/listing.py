"""Times `launch ls` over 1,000 runs beside `launch status` of one, and fails if it takes over three times as long.

The runs are copies of a real one, under other ids. Times are medians of whole processes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from launcher.cli.render.text import table

BAR = 3
REPEATS = 7
LAUNCH = [sys.executable, "-P", "-m", "launcher"]


def seconds(folder: Path, *arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([*LAUNCH, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def measure(folder: Path, runs: int, tasks: int) -> tuple[float, float, float]:
    """The seconds of `status`, of the first `ls`, and of later ones."""
    spec = {
        "vars": {"n": 0},
        "sweep": {"vars.n": f"range({tasks})"},
        "steps": {"a": {"command": ["true", "${vars.n}"]}},
    }
    (folder / "spec.yaml").write_text(json.dumps(spec))
    seconds(folder, "run", "spec.yaml")
    (original,) = (folder / ".launch/runs").iterdir()
    alone = median(seconds(folder, "status") for _ in range(REPEATS))
    for number in range(1, runs):
        shutil.copytree(original, original.with_name(f"20260101-000000-{number:04x}"), symlinks=True)
    return alone, seconds(folder, "ls"), median(seconds(folder, "ls") for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    options, rows = parser.parse_args(), []
    for tasks in (1, 4, 20):
        with tempfile.TemporaryDirectory() as scratch:
            status, first, later = measure(Path(scratch), options.runs, tasks)
        rows.append((tasks, status, first, later, later / status))
    print(table(("tasks in a run", "status s", "first ls s", "later ls s", "ls over status"), rows))
    sys.exit(any(ratio > BAR for *_, ratio in rows))


if __name__ == "__main__":
    main()
