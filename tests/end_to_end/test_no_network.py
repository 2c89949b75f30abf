"""The main job on a cluster whose nodes have no network."""

import json

from hub_server import serving_hub
from random_model import made_up_text
from workspaces import CONFIGS, states

# The job's script starts itself again in a network namespace of its own, where not even loopback is up.
CUT_OFF = '[ -n "$IS_CUT_OFF" ] || IS_CUT_OFF=1 exec unshare --net bash "$0"'


def test_the_main_job_needs_no_network_on_the_nodes(workspace, slurm, tiny_folder):
    slurm.configure(setup=[CUT_OFF])
    rows = "".join(json.dumps({"text": made_up_text(seed, 100)}) + "\n" for seed in range(100)).encode()
    repositories = {
        "lab/tiny": {path.name: path.read_bytes() for path in tiny_folder.iterdir()},
        "datasets/lab/tales": {f"train-{index}.jsonl": rows for index in range(3)},
    }
    overrides = [
        *("vars.model=lab/tiny", "vars.samples=4", "vars.train_samples=4", "vars.tokens=64", "vars.steps=2"),
        *(f"steps.{step}.with.data=hf://datasets/lab/tales" for step in ("calibrate", "dataset")),
        *(f"steps.{step}=null" for step in ("rtn", "eval_rtn", "eval_yaqa")),
        "steps.quantize.with.layers=[{match: '*', bits: 16}, {match: '*.down_proj', bits: 4}]",
        "steps.eval_qad.with.samples=4",
        "steps.dataset.with.mix_in=0",
    ]
    with serving_hub(workspace, repositories) as downloaded:
        hub = workspace.env["HF_ENDPOINT"]
        probe = ["python", "-c", f"import urllib.request; urllib.request.urlopen('{hub}/api/models/lab/tiny')"]
        slurm.run({"steps": {"probe": {"command": probe}}}, status=1)
        assert "unreachable" in workspace.launch("logs").stdout
        done = workspace.json("run", CONFIGS / "qad.yaml", *overrides, "--on", "slurm", "--gpu", "t4", "--no-check")
    assert set(states(done).values()) == {"succeeded"}
    assert [name for name in downloaded if name.startswith("train-")] == ["train-0.jsonl"]
