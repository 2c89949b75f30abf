"""Times the launcher beside Hydra, TorchX and Snakemake, on commands that do nothing, two at a time where a tool can.

FOLDER gets an environment for each tool, ours from a wheel, with bytecode compiled. Times are medians of whole
processes, each from an empty working folder, with the tools taking turns.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from launcher.cli.render.text import table

ROOT = Path(__file__).parent.parent
TOOLS = {"launch": str(ROOT), "hydra": "hydra-core==1.3.8", "torchx": "torchx==0.7.0", "snakemake": "snakemake==9.27.2"}
HYDRA_APP = """
import subprocess, hydra

@hydra.main(version_base=None)
def main(config):
    subprocess.run(["true", str(config.i)], check=True)

main()
"""
SNAKEFILE = """
rule all:
    input: expand("out/{i}", i=range(config["count"]))
rule one:
    output: touch("out/{i}")
    shell: "true {wildcards.i}"
"""


def install(folder: Path) -> None:
    uv = shutil.which("uv") or str(ROOT / ".tools/bin/uv")
    for name, wanted in TOOLS.items():
        python = folder / name / "bin/python"
        if not python.exists():
            subprocess.run([uv, "venv", "-q", "-p", sys.executable, folder / name], check=True)
        again = ["--reinstall-package", "launch"] * (name == "launch")
        subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "-p", python, *again, wanted], check=True)


def commands(folder: Path, count: int, *, runs: bool) -> dict[str, list[str | Path]]:
    snakemake = [folder / "snakemake/bin/snakemake", "-c2", "--quiet", "all", "--config", f"count={count}"]
    found = {
        "launch": [folder / "launch/bin/launch", "run" if runs else "plan", "spec.yaml"],
        "snakemake": snakemake + ["--dry-run"] * (not runs),
    }
    if runs:
        points = ["+i=0"] if count == 1 else ["--multirun", f"+i=range({count})"]
        found["hydra"] = [folder / "hydra/bin/python", "app.py", *points]
    if count == 1:
        found["torchx"] = [folder / "torchx/bin/torchx", "run", "-s", "local_cwd", "utils.sh", "true"]
    return found


def timed(command: list[str | Path], work: Path, count: int) -> tuple[float, float]:
    """Seconds, and the MiB of the largest process."""
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    inner = min(count, 100)
    sweep = f"sweep: {{vars.i: {list(range(count // inner))}, vars.j: {list(range(inner))}}}" * (count > 1)
    step = "steps: {a: {command: ['true', '${vars.i}', '${vars.j}']}}"
    (work / "spec.yaml").write_text(f"vars: {{i: 0, j: 0}}\n{step}\n{sweep}")
    (work / "app.py").write_text(HYDRA_APP)
    (work / "Snakefile").write_text(SNAKEFILE)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LAUNCH_"))}
    with (work / "log").open("wb") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=work, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, (work / "log").read_text()
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rows = parser.parse_args().folder.absolute(), []
    install(folder)
    for verb, count, repeats in (("run", 1, 7), ("run", 200, 3), ("plan", 1_000, 3), ("plan", 10_000, 1)):
        found = defaultdict(list)
        for _ in range(repeats):
            for name, command in commands(folder, count, runs=verb == "run").items():
                found[name].append(timed(command, folder / "work", count))
        seconds = [median(taken for taken, _ in found[name]) if name in found else None for name in TOOLS]
        rows.append((f"{verb} {count}", *seconds, round(found["launch"][0][1])))
    print(table(("work", *(f"{name} s" for name in TOOLS), "launch MiB"), rows))


if __name__ == "__main__":
    main()
