"""The QAD pipeline on a tiny model, on each backend."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from workspaces import CONFIGS, Workspace, by_id

# The same arithmetic, summed in another order.
TWO_NODE_TOLERANCE = 1e-3
# Rounding feeds those last digits into its decisions.
ROUNDED_TOLERANCE = 0.1
RATES = dict.fromkeys((f"{part}learning_rate" for part in ("", "scale_", "zero_point_", "norm_")), 0.001)


@pytest.fixture(scope="module")
def job(tiny_folder):
    sizes = [
        "vars.samples=4",
        "vars.train_samples=4",
        "vars.tokens=64",
        "vars.steps=4",
        "steps.quantize.with.method=ldlq",
        # Each shape is another compilation, in each process of two nodes.
        "steps.quantize.with.layers=[{match: '*', bits: 16}, {match: '*.down_projection', bits: 4}]",
        "steps.eval_qad.with.samples=4",
        *(f"steps.train.with.{name}={rate}" for name, rate in RATES.items()),
    ]
    without = ["steps.rtn=null", "steps.eval_rtn=null", "steps.eval_yaqa=null"]
    return [CONFIGS / "qad.yaml", f"vars.model={tiny_folder}", *sizes, *without, "resources.cpus=1", "--gpu", "t4"]


@pytest.fixture(scope="module")
def local(tmp_path_factory, job):
    with Workspace(tmp_path_factory.mktemp("local")) as workspace:
        return by_id(workspace.json("run", *job))


def weights(task):
    """The header, whose keys come in any order, and every byte after it."""
    data = Path(task["output"], "model/model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


@pytest.mark.parametrize("backend", ["slurm", "modal", "ssh"])
def test_the_pipeline_gives_the_same_metrics_and_model_everywhere(request, workspace, job, local, backend):
    request.getfixturevalue(backend)
    remote = by_id(workspace.json("run", *job, "--on", backend, "--no-check"))
    assert {name: task["metrics"] for name, task in remote.items()} == {
        name: task["metrics"] for name, task in local.items()
    }
    workspace.launch("fetch", "train")
    assert weights(remote["train"]) == weights(local["train"])
    # A later step's key holds the version of each output that it reads, which is new each time that one is made.
    assert Path(remote["import"]["output"]).name == Path(local["import"]["output"]).name


def training(local, steps, **more):
    settings = {"model": local["quantize"]["output"], "data": local["dataset"]["output"], "steps": steps} | RATES | more
    return {"lane": "qad.train", "with": settings, "resources": {"grace": "50s"}}


def spec_of(**steps):
    return {"resources": {"gpu": "t4", "cpu_fallback": True}, "steps": steps}


def test_training_that_is_requeued_ends_with_the_same_weights(slurm, workspace, local):
    slurm.run(spec_of(train=training(local, 200) | {"cache": False}), "--detach")
    workspace.logged("train", "step 2:")
    slurm.handle("scontrol", "requeue", slurm.handle("squeue", "-h", "-o", "%i"))
    (requeued,) = workspace.finished()["tasks"]
    assert requeued["attempts"] == 2 and "resuming from the checkpoint at step" in workspace.launch("logs").stdout
    assert weights(requeued) == weights(workspace.json("run", "spec.yaml")["tasks"][0])


def test_two_nodes_match_one(slurm, workspace, local):
    from launcher_jobs.sketch.store import load_sketch

    calibration = {"lane": "yaqa.calibrate", "with": {"model": local["import"]["output"], "samples": 4, "tokens": 64}}
    tasks = by_id(slurm.run(spec_of(calibrate=calibration, train=training(local, 4)), "resources.nodes=2"))
    assert tasks["train"]["rewrites"]["jax.mesh"] == "data" and "1: step 4" in workspace.launch("logs", "train").stdout
    alone = by_id(
        workspace.json(
            "run", workspace.write("one.yaml", json.dumps(spec_of(train=training(local, 4) | {"cache": False})))
        )
    )
    assert alone["train"]["output"] != tasks["train"]["output"]
    losses = [
        json.loads(Path(each["train"]["output"], "losses.json").read_text())["train_kl"] for each in (tasks, alone)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=TWO_NODE_TOLERANCE)
    on_two, on_one = (load_sketch(Path(each["calibrate"]["output"], "sketch")) for each in (tasks, local))
    for path, factors in on_one.items():
        for one, two in zip(factors, on_two[path], strict=True):
            assert one is two is None or np.linalg.norm(one - two) <= TWO_NODE_TOLERANCE * np.linalg.norm(one)


def test_two_nodes_stop_at_one_step_and_continue_from_its_checkpoint(slurm, workspace, local):
    refit = {"original": local["import"]["output"], "sketch": local["calibrate"]["output"]}
    slurm.run(spec_of(train=training(local, 100_000, **refit)), "resources.nodes=2", "--detach")
    workspace.logged("train", "step 2:")
    slurm.handle("scancel", "--batch", "--signal=USR2", slurm.handle("squeue", "-h", "-o", "%i"))
    log = workspace.logged("train", "resuming from", 2)
    last_steps = [re.findall(rf"^{node}: step (\d+):", log.partition("--- attempt 2")[0], re.M)[-1] for node in "01"]
    workspace.logged("train", f"1: step {int(last_steps[0]) + 2}:")
    assert re.findall(r"checkpoint at step (\d+)", log) == last_steps and len(set(last_steps)) == 1
    first, second = map(float, re.findall(r"refitted: validation KL ([\d.]+),", log))
    assert first == second == pytest.approx(local["train"]["metrics"]["refit_kl"], rel=ROUNDED_TOLERANCE)
