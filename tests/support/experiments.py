"""A training script and specs for tests of sweeps. Its loss is least at a rate of 2, and a seed adds to it."""

import json

import pytest
from sites import Site

TRAIN = """
    import json, os, sys
    from pathlib import Path

    rate, seed = map(int, sys.argv[1:3])
    output = Path(os.environ["LAUNCH_OUTPUT"])
    (output / "model").write_text(f"{rate} {seed}")
    special = json.loads(os.environ.get("SPECIAL", "{}")).get(f"{rate} {seed}")
    if special == "fail":
        sys.exit("diverged")
    loss = (rate - 2) ** 2 + seed if special is None else float(special.replace("none", "0"))
    (output / "metrics.json").write_text(json.dumps({"other": 1} if special == "none" else {"loss": loss}))
    (output / "curves.jsonl").write_text("".join(json.dumps({"step": n, "loss": loss + 9 / n}) + "\\n" for n in range(1, 9)))
"""


def sweep_spec(workspace, steps=None, *, rates=(1, 2, 3), seeds=(0,), special=None, **top):
    """`special` has, by "RATE SEED", a loss, "fail" or "none"."""
    workspace.write("train.py", TRAIN)
    train = {"command": ["python", "-S", "train.py", "${vars.rate}", "${vars.seed}"], "cache": True}
    train["env"] = {"SPECIAL": json.dumps(special or {})}
    spec = {"name": "tune", "vars": {"rate": 2, "seed": 0}, "steps": {"train": train, **(steps or {})}}
    spec["sweep"] = {"vars.rate": list(rates), "vars.seed": list(seeds)}
    workspace.write("spec.yaml", json.dumps(spec | top))
    return spec | top


def reader(reference, name="model", **keys):
    return {"command": ["cat", f"{reference}/{name}"], **keys}


on_every_backend = pytest.mark.parametrize("backend", ["local", "slurm", "modal", "ssh"])


def site_for(request, workspace, backend):
    return Site(workspace, "local", None) if backend == "local" else request.getfixturevalue(backend)
