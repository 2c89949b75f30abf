"""`launch run -- COMMAND`, with real Hydra, argparse and torchrun."""

import json
from pathlib import Path

import environments
import pytest
from workspaces import states


def test_an_argparse_script_is_swept_with_no_yaml(workspace):
    workspace.write(
        "train.py",
        """
        import argparse, json, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float), parser.add_argument("--out"), parser.add_argument("--json", action="store_true")
        options = parser.parse_args()
        json.dump({"lr": options.lr, "note": os.environ["NOTE"]}, open(options.out + "/metrics.json", "w"))
    """,
    )
    result = workspace.launch(
        "run",
        "-m",
        "--json",
        "env.NOTE=hi",
        "--",
        "python",
        "train.py",
        "--lr=1e-3,1e-2",
        "--out",
        "${output}",
        "--json",
    )
    document = json.loads(result.stdout)
    assert document["name"] == "train"
    assert [(task["point"], task["metrics"]) for task in document["tasks"]] == [
        ({"vars.lr": lr}, {"lr": lr, "note": "hi"}) for lr in (0.001, 0.01)
    ]


def test_a_spec_may_still_stand_on_either_side_of_the_dashes(workspace):
    workspace.write("spec.yaml", "vars: {a: 0}\nsteps: {one: {command: [echo, '${vars.a}']}}")
    for words in (["spec.yaml", "--", "vars.a=1,2"], ["--", "spec.yaml", "vars.a=1,2"]):
        assert json.loads(workspace.launch("plan", "--json", *words).stdout)["tasks"][0]["command"] == ["echo", "1,2"]
    assert "Name a spec, or give a command after --" in workspace.launch("run", status=2).stderr


@pytest.mark.slow
def test_an_unchanged_hydra_script_gets_the_points_of_hydras_own_multirun(workspace):
    python = environments.hydra()
    workspace.write("conf/config.yaml", "lr: 0.1\nsizes: [1]\ntext: x")
    workspace.write(
        "app.py",
        """
        import json, hydra
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf

        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(config):
            with open(HydraConfig.get().runtime.output_dir + "/metrics.json", "w") as file:
                json.dump(OmegaConf.to_container(config, resolve=True), file)

        main()
    """,
    )
    overrides = ["lr=1e-3,1e-2", "sizes=[1,2],[3]", "text='a,b'", "+n=range(1,2)", "+copy=${lr}"]
    ours = json.loads(workspace.launch("run", "-m", "--json", "--", python, "app.py", *overrides).stdout)["tasks"]
    workspace.launch("exec", "--", python, "app.py", "-m", *overrides)
    theirs = [json.loads(path.read_text()) for path in sorted(workspace.path.glob("multirun/*/*/*/metrics.json"))]
    assert len(theirs) == 4 and [task["metrics"] for task in ours] == theirs
    assert all(Path(task["output"], ".hydra/config.yaml").exists() for task in ours)


def test_torchrun_starts_a_process_for_each_card_and_two_tasks_keep_apart(workspace, torch_python):
    workspace.write(
        "sum.py",
        """
        import json, os, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        # Both groups are alive at once.
        open("ready" + sys.argv[1], "w").close()
        while len([name for name in os.listdir() if name.startswith("ready")]) < 2:
            time.sleep(0.1)
        dist.all_reduce(total := torch.tensor(int(sys.argv[1])))
        if dist.get_rank() == 0:
            json.dump({"total": int(total)}, open(os.environ["LAUNCH_OUTPUT"] + "/metrics.json", "w"))
        dist.destroy_process_group()
    """,
    )
    step = {"command": [str(torch_python.with_name("torchrun")), "sum.py", "${vars.n}"]}
    resources = {"gpu": "t4:2", "cpu_fallback": True, "cpus": 1, "time": "5m"}
    workspace.write(
        "spec.yaml",
        json.dumps({"vars": {"n": 0}, "sweep": {"vars.n": [1, 10]}, "resources": resources, "steps": {"a": step}}),
    )
    workspace.env["GLOO_SOCKET_IFNAME"] = "lo"
    assert [task["metrics"]["total"] for task in workspace.json("run", "spec.yaml")["tasks"]] == [2, 20]


def test_the_users_own_torchrun_variables_stay(workspace):
    workspace.env["PET_MASTER_PORT"] = "1234"
    command = ["sh", "-c", "echo $PET_MASTER_PORT $PET_NPROC_PER_NODE $PET_NNODES ${RANK:-none}"]
    assert states(json.loads(workspace.launch("run", "--json", "env.PET_NPROC_PER_NODE=5", "--", *command).stdout)) == {
        "main": "succeeded"
    }
    assert workspace.launch("logs").stdout == "1234 5 1 none\n"
