"""Times four small JAX jobs on one card: with the whole card each, and so in turn, and with a quarter each.

Times are of the whole `launch run`, with no compilation cache. It exits with 1 unless sharing is sooner.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.cli.render.text import table

JOB = """
import json, os, sys
import jax, jax.numpy as jnp

def loss(weights, inputs):
    hidden = inputs
    for matrix in weights:
        hidden = jnp.tanh(hidden @ matrix)
    return jnp.mean((hidden - jnp.sin(inputs)) ** 2)

@jax.jit
def update(weights, step):
    value, gradients = jax.value_and_grad(loss)(weights, jax.random.normal(jax.random.key(step), (256, 256)))
    return [matrix - 0.1 * gradient for matrix, gradient in zip(weights, gradients)], value

weights = list(jax.random.normal(jax.random.key(int(sys.argv[1])), (4, 256, 256)) / 16)
for step in range(int(sys.argv[2])):
    weights, value = update(weights, step)
    value = float(value)
device = jax.devices()[0]
limit = (device.memory_stats() or {}).get("bytes_limit", 0) // 2**20
with open(os.environ["LAUNCH_OUTPUT"] + "/metrics.json", "w") as file:
    json.dump({"loss": value, "device": device.device_kind, "limit_mib": limit}, file)
"""


def timed(folder: Path, gpu: str, updates: int) -> tuple[float, dict[str, object]]:
    """The seconds, and what the first job reported."""
    command = [sys.executable, "-P", "-m", "launcher", "run", "--gpu", gpu, "--json", "spec.json"]
    step = {"command": [sys.executable, "job.py", "${vars.seed}", str(updates)]}
    spec = {"vars": {"seed": 0}, "sweep": {"vars.seed": [0, 1, 2, 3]}, "resources": {"cpu_fallback": True}}
    (folder / "spec.json").write_text(json.dumps(spec | {"steps": {"train": step}}))
    started = time.monotonic()
    printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"LAUNCH_HOME": str(folder / "home")})
    return time.monotonic() - started, json.loads(printed)["tasks"][0]["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="any")
    parser.add_argument("--updates", type=int, default=5000, help="of each job")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    requests = (options.card, f"{options.card}:0.25")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        rounds = [[timed(Path(folder), gpu, options.updates) for gpu in requests] for _ in range(options.repeats)]
    rows = [
        (gpu, statistics.median(seconds for seconds, _ in runs), runs[0][1]["device"], runs[0][1]["limit_mib"])
        for gpu, runs in zip(requests, zip(*rounds, strict=True), strict=True)
    ]
    print(table(("--gpu", "median seconds", "ran on", "JAX's limit in MiB"), rows))
    sys.exit(rows[1][1] >= rows[0][1])


if __name__ == "__main__":
    main()
