"""A smoke test of configs/qad.yaml on the real model, from a wheel installed outside the checkout."""

import json

import pytest
from environments import installed
from workspaces import by_id, stock_reply

SPEC = "configs/qad.yaml"


@pytest.mark.smollm
def test_smollm2_from_the_hub_becomes_an_int4_model_that_chats(workspace, tmp_path_factory):
    workspace.program = [installed(tmp_path_factory.mktemp("wheel"), "wheel", lanes=True).with_name("launch")]
    workspace.launch("init")
    del workspace.env["JAX_DISABLE_MOST_OPTIMIZATIONS"]
    sizes = [
        "vars.samples=8",
        "vars.train_samples=8",
        "vars.tokens=64",
        "vars.steps=2",
        "steps.calibrate.with.data=${output:dataset}",
        "steps.calibrate.with.sketch=ldlq",
        # The refit rounds with feedback, and once is enough here.
        "steps.quantize.with.method=rtn",
        "steps.train.with.validations=1",
        "steps.train.with.candidates=1",
        "steps.eval_qad.with.samples=4",
    ]
    without = ["steps.rtn=null", "steps.eval_rtn=null", "steps.eval_yaqa=null"]
    document = workspace.json("run", SPEC, *sizes, *without, "--gpu", "t4")
    metrics = by_id(document)["eval_qad"]["metrics"]
    assert metrics["kl"] < 0.3 and metrics["size_mib"] < 120
    assert by_id(document)["train"]["metrics"]["refit_kl"] < by_id(document)["train"]["metrics"]["start_kl"]
    assert "Paris" in stock_reply(workspace, document)

    # With no hub to ask, the downloaded commit is used, and that is said.
    workspace.env["HF_HUB_OFFLINE"] = "1"
    result = workspace.launch("plan", SPEC, *sizes, *without, "--gpu", "t4", "--json")
    assert all(task["cached"] for task in json.loads(result.stdout)["tasks"])
    assert "downloaded commit" in result.stderr
