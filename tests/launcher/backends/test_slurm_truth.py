"""What `launch` says of a Slurm job is true, whatever was killed, refused or slow."""

import json
import signal
import sys
import tarfile
from datetime import datetime, timedelta

import psutil
import pytest
import slurm_cluster
from faults import strike
from sites import CHECKPOINTING, Site, shell
from slurm_faults import hang_node, in_queue, limit_submitted_jobs, real, trial
from workspaces import LAUNCH, ROOT, by_id, is_alive, states, wait_until

from launcher.backends.slurm.queue import Job, activity
from launcher.store.home import Home
from launcher.store.runs import Run

RELEASED_LAUNCHER = ROOT / "tests/stored/1/launcher.tar.gz"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["submitter", "cancel, submitting"])
def test_a_run_on_slurm_recovers(tmp_path, fault):
    """`benchmarks/many_faults.py --on slurm` runs every fault. One that comes too late to strike proves nothing."""
    assert any(trial(tmp_path / str(seed), fault, f"{fault} {seed}") for seed in range(5))


def test_cancel_stops_a_submission_and_takes_the_job_that_was_on_its_way(slurm, workspace):
    wait = f"until [ -e {workspace.path}/.launch/runs/*/cancel ]; do sleep 0.1; done; sleep 1"
    workspace.fake_program("sbatch", f'echo call >> {workspace.path}/calls; {wait}; exec {real("sbatch")} "$@"')
    workspace.write("spec.yaml", json.dumps({"steps": {name: shell("sleep 600") for name in "abc"}}))
    with workspace.start("run", "spec.yaml", "--on", "slurm", "--detach"):
        workspace.read("calls")
        assert set(states(workspace.json("cancel")).values()) == {"cancelled"}
        assert workspace.read("calls") == "call" and in_queue(slurm.handle) == []


@pytest.mark.slow
def test_a_node_that_comes_back_changes_neither_the_status_nor_the_output(workspace):
    """The old attempt's writer has an empty environment, so that it cannot be found and killed, as on another node."""
    late = f"until [ -e {workspace.path}/go ]; do sleep 0.1; done; echo old > $0/result; echo > {workspace.path}/wrote"
    script = f"""
        [ $LAUNCH_ATTEMPT = 2 ] && {{ cp $LAUNCH_OUTPUT/saved $LAUNCH_OUTPUT/result; exit; }}
        echo checkpoint > $LAUNCH_OUTPUT/saved
        env -i sh -c 'trap "" TERM; echo $1 > {workspace.path}/worker; {late}' $LAUNCH_OUTPUT $PPID
    """
    workspace.write("job.sh", script)
    with slurm_cluster.running_cluster() as cluster:
        workspace.env |= cluster.env
        Site(workspace, "slurm", cluster).run({"steps": {"a": {"command": ["bash", "job.sh"]}}}, "--detach")
        worker = psutil.Process(int(workspace.read("worker")))
        frozen = hang_node(cluster, worker)
        try:
            before = workspace.finished()
            workspace.write("go", "")
            strike(frozen, signal.SIGCONT)
            workspace.read("wrote")
            wait_until(lambda: not is_alive(worker.pid))
        finally:
            strike(frozen, signal.SIGKILL)
        assert before["state"] == "succeeded" and workspace.json("status")["tasks"] == before["tasks"]
        assert workspace.read_output(before, "a", "result") == "checkpoint"


def sweep(workspace, points, last="true"):
    first = shell(f"echo ${{vars.n}} >> {workspace.path}/ran; {last}")
    steps = {"first": first, "second": shell("true", needs=["first"])}
    return {"vars": {"n": 0}, "sweep": {"vars.n": list(range(points))}, "steps": steps}


def test_under_a_limit_the_jobs_queue_the_rest_and_one_failure_spares_the_others(slurm, workspace):
    limit_submitted_jobs(workspace, 3)
    gathering = "steps.all={command: [ls, '${outputs:second}']}"
    tasks = slurm.run(sweep(workspace, 4, "[ ${vars.n} != 1 ]"), gathering, "--detach")["tasks"]
    assert "QOSMaxSubmitJobPerUserLimit" in tasks[-1]["detail"]
    workspace.launch("logs", "-f")
    unusual = {task: state for task, state in states(workspace.json("status")).items() if state != "succeeded"}
    assert unusual == {"first.1": "failed", "second.1": "skipped"}
    assert workspace.launch("logs", "all").stdout.split() == ["index.json", "second.0", "second.2", "second.3"]
    assert sorted((workspace.path / "ran").read_text().split()) == list("0123")


def test_with_no_room_at_all_the_run_is_refused_and_can_be_resumed(slurm, workspace):
    limit_submitted_jobs(workspace, 0)
    assert "no room for even one job" in slurm.run({"steps": {"a": shell("true")}}, status=3)["error"]
    workspace.launch("resume", status=3)
    assert workspace.json("status")["state"] == "cancelled"
    limit_submitted_jobs(workspace, 1)
    assert workspace.json("resume")["state"] == "succeeded"


@pytest.mark.slow
def test_at_max_job_count_the_last_job_stays_until_there_is_room(workspace, monkeypatch):
    """Jobs that have ended count too, until Slurm forgets them. While the epilog runs, the one that stays is COMPLETING."""
    workspace.fake_program("epilog", "/bin/sleep 2")
    limits = f"MaxJobCount=4\nMinJobAge=2\nEpilog={workspace.path}/bin/epilog\n"
    monkeypatch.setattr(slurm_cluster, "CONFIG", slurm_cluster.CONFIG + limits)
    with slurm_cluster.running_cluster() as cluster:
        workspace.env |= cluster.env
        assert Site(workspace, "slurm", cluster).run(sweep(workspace, 3))["state"] == "succeeded"
    (waves,) = workspace.path.glob(".launch/runs/*/slurm/waves.json")
    assert json.loads(waves.read_text())["refusal"] == "the cluster's queue is full"
    assert sorted((workspace.path / "ran").read_text().split()) == list("012")


def test_runs_that_have_ended_are_read_and_removed_with_no_scheduler(slurm, workspace):
    follower = shell("true", needs=["a"])
    failed = slurm.run({"steps": {"a": shell("false"), "b": follower}}, status=1)
    slurm.run({"steps": {"a": shell("sleep 600"), "b": follower}}, "--detach")
    cancelled = workspace.json("cancel")
    # Only the statuses show this one's end, as if nobody had watched it.
    (workspace.path / ".launch/runs" / failed["run"] / "slurm/ended.json").unlink()
    for program in ("squeue", "scancel", "scontrol", "sinfo"):
        workspace.fake_program(program, f"touch {workspace.path}/asked; exit 1")
    for document in (failed, cancelled):
        assert states(workspace.json("status", document["run"])) == states(document)
    workspace.launch("gc", failed["run"], cancelled["run"])
    assert not list(workspace.path.glob(".launch/runs/*")) and not (workspace.path / "asked").exists()


@pytest.mark.parametrize("site", ["local", "slurm"])
def test_a_refused_resume_leaves_the_run_cancelled(request, workspace, site):
    if site == "slurm":
        request.getfixturevalue("slurm")
    steps = {"a": shell("sleep 600", secrets=["TOKEN"]), "b": shell("true", needs=["a"])}
    workspace.write("spec.yaml", json.dumps({"steps": steps}))
    workspace.env["TOKEN"] = "a long secret"
    workspace.launch("run", "spec.yaml", "--on", site, "--detach")
    workspace.launch("cancel")
    del workspace.env["TOKEN"]
    assert "TOKEN" in workspace.start("resume").communicate()[1]
    assert set(states(workspace.json("status")).values()) == {"cancelled"}


def test_a_run_that_the_release_submitted_is_read_cancelled_and_resumed(slurm, workspace, tmp_path_factory):
    released = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASED_LAUNCHER) as tar:
        tar.extractall(released, filter="data")
    workspace.write("job.sh", CHECKPOINTING)
    steps = {
        "first": shell(f"echo once >> {released}/ran; echo made > $LAUNCH_OUTPUT/word", cache=True),
        "a": {"command": ["bash", "job.sh"], "needs": ["first"]},
        "b": shell("cat ${output:first}/word ${output:a}/saved"),
    }
    workspace.program = ["env", f"PYTHONPATH={released}", sys.executable, "-P", "-m", "launcher"]
    run = slurm.run({"steps": steps}, "--detach")["run"]
    workspace.program = LAUNCH
    assert Run(Home(workspace.path / ".launch"), run).record.format == 1
    workspace.logged("a", "started")
    assert states(workspace.json("status")) == {"first": "succeeded", "a": "running", "b": "pending"}
    assert workspace.json("cancel")["state"] == "cancelled" and in_queue(slurm.handle) == []
    assert by_id(workspace.json("resume"))["a"]["attempts"] == 2
    assert workspace.launch("logs", "b").stdout == "made\ncheckpoint\n" and (released / "ran").read_text() == "once\n"


def ago(seconds):
    return (datetime.now() - timedelta(seconds=seconds)).isoformat(timespec="seconds")


@pytest.mark.parametrize(
    ("ids", "jobs", "is_lost"),
    [
        # On NFS its status may not show here yet.
        ({"a": "1"}, {"1": ("COMPLETED", 30)}, False),
        ({"a": "1"}, {"1": ("COMPLETED", 200)}, True),
        ({"a": "1"}, {"1": ("FAILED", 1)}, True),
        ({"a": "1"}, {}, True),
        # The ids are missing, or are still those of an earlier submission.
        ({}, {"2": ("RUNNING", 0)}, False),
        ({"a": "1"}, {"1": ("CANCELLED", 9), "2": ("PENDING", 0)}, False),
        ({}, {}, True),
    ],
)
def test_a_task_is_lost_only_if_no_job_can_be_running_it(tmp_path, ids, jobs, is_lost):
    queue = {job_id: Job(state, "None", ago(seconds)) for job_id, (state, seconds) in jobs.items()}
    found = activity(Run(Home(tmp_path), "run"), ids, queue, ["a"])
    assert ("a" in found.ended, found.is_active) == (is_lost, not is_lost)
