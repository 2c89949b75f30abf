"""What holds on every remote backend, against real Slurm daemons, the real Modal client and a real sshd."""

import subprocess

import pytest
from sites import CHECKPOINTING, shell
from workspaces import H100, by_id, states

AWKWARD = "two words, 'single' \"double\" $HOME `id` \\\nnext line é"


@pytest.fixture(params=["slurm", "modal", "ssh"])
def site(request):
    return request.getfixturevalue(request.param)


def test_a_detached_graph_finishes_from_its_snapshot(site, workspace, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "big data.bin"
    outside.write_bytes(b"x" * 5_000_000)
    subprocess.run(["git", "init", "-q"], cwd=workspace.path, check=True)
    for name in ("tracked.txt", "untracked.txt", "ignored.txt", "data/named.txt"):
        workspace.write(name, "before\n")
    workspace.write(".gitignore", "ignored.txt\ndata/\n")
    subprocess.run(["git", "add", "tracked.txt"], cwd=workspace.path, check=True)
    workspace.write("tracked.txt", "edited\n")
    workspace.write(
        "run.sh", '#!/bin/sh\ncat tracked.txt link data/named.txt > "$LAUNCH_OUTPUT/seen"\ntest ! -e ignored.txt\n'
    ).chmod(0o755)
    (workspace.path / "link").symlink_to("untracked.txt")
    steps = {
        "wait": shell("sleep 2"),
        "read": {"command": ["./run.sh"], "needs": ["wait"], "inputs": ["data"]},
        "size": {"command": ["wc", "-c", str(outside)], "inputs": [str(outside)]},
        "echo": shell('cat "$0/seen"; printf %s "$VALUE" > "$LAUNCH_OUTPUT/value"', env={"VALUE": AWKWARD}),
    }
    steps["echo"]["command"].append("${output:read}")
    assert site.run({"steps": steps}, "--detach")["state"] == "running"
    for name in ("tracked.txt", "untracked.txt", "run.sh"):
        workspace.write(name, "after\n")
    (workspace.path / "config/launch/site.yaml").unlink()

    assert workspace.launch("logs", "echo", "-f").stdout == "edited\nbefore\nbefore\n"
    assert workspace.finished()["state"] == "succeeded"
    assert workspace.launch("logs", "size").stdout.startswith("5000000 ")
    workspace.launch("fetch", "--to", "results")
    assert (workspace.path / "results/echo/value").read_text() == AWKWARD
    assert "would be overwritten" in workspace.launch("fetch", "--to", "results", status=2).stderr


def test_a_failure_is_paid_for_once_skips_its_followers_and_can_be_resumed(site, workspace):
    steps = {
        "good": shell("echo once", cache=True),
        "bad": shell('echo "out of resource: shared memory"; [ $LAUNCH_ATTEMPT = 2 ]', needs=["good"]),
        "next": shell("true", needs=["bad"]),
        "last": shell("true", needs=["next"]),
    }
    failed = site.run({"steps": steps}, status=1)
    assert states(failed) == {"good": "succeeded", "bad": "failed", "next": "skipped", "last": "skipped"}
    assert [by_id(failed)["bad"][key] for key in ("attempts", "cause")] == [1, "failed"]
    assert "| out of resource" in workspace.launch("status").stderr
    assert site.name != "slurm" or site.handle("squeue", "--noheader", "--states=pending,running") == ""
    resumed = workspace.json("resume")
    assert resumed["state"] == "succeeded" and by_id(resumed)["good"]["attempts"] == 1
    assert states(site.run({"steps": {"renamed": steps["good"]}})) == {"renamed": "cached"}


def test_cancel_waits_for_the_checkpoint_and_resume_continues_from_it(site, workspace):
    site.start_checkpointing()
    assert "still running" in workspace.launch("resume", status=2).stderr
    assert states(workspace.json("cancel")) == {"a": "cancelled", "b": "cancelled"}
    assert workspace.json("resume")["state"] == "succeeded"
    assert "resumed from checkpoint" in workspace.launch("logs", "a").stdout


def test_a_time_limit_continues_only_from_a_checkpoint(site, workspace):
    workspace.write("job.sh", CHECKPOINTING)
    steps = {"saves": {"command": ["bash", "job.sh"]}, "stuck": shell("sleep 600")}
    tasks = by_id(site.run({"resources": {"time": "2s"}, "steps": steps}, status=1))
    assert [(task["state"], task["cause"], task["attempts"]) for task in tasks.values()] == [
        ("succeeded", None, 2),
        ("failed", "timeout", 1),
    ]


def test_a_secret_reaches_the_child_and_no_file_of_ours(site, workspace):
    secret = 'hunter2-"quoted"'
    spec = {"secrets": ["MY_TOKEN"], "steps": {"a": shell('echo "token: $MY_TOKEN"; printf %s "$MY_TOKEN" | wc -c')}}
    assert "MY_TOKEN is not set" in site.run(spec, status=2)["error"]
    workspace.env["MY_TOKEN"] = secret
    assert "holds the value of the secret MY_TOKEN" in site.run(spec, "env.COPY=${oc.env:MY_TOKEN}", status=2)["error"]
    site.run(spec)
    assert workspace.launch("logs").stdout == f"token: [secret]\n{len(secret)}\n"
    assert "hunter2" not in workspace.launch("plan", "spec.yaml", "--on", site.name, "--json").stdout
    folders = [workspace.path / ".launch", *([site.handle.volume] if site.name == "modal" else [])]
    folders += [site.handle.path] if site.name == "ssh" else []
    assert [
        path for folder in folders for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ] == []


@pytest.mark.parametrize("site", ["slurm", "modal"], indirect=True)
def test_the_worker_plans_again_for_the_card_that_it_got(site, workspace):
    workspace.fake_gpus(H100, H100, H100, H100)
    (task,) = site.run({"steps": {"a": shell("echo flags: $XLA_FLAGS")}}, "--gpu", "t4")["tasks"]
    plans = task["plans"]
    assert (
        "T4" in plans["submitted"]["target"] and plans["submitted"]["rewrites"]["lalamo.activation_dtype"] == "float32"
    )
    assert "H100" in plans["actual"]["target"] and plans["actual"]["rewrites"] == {}
    assert workspace.launch("logs").stdout == "flags:\n"
    assert "planned for 1 x Tesla T4, and again for 1 x NVIDIA H100" in workspace.launch("status").stderr
