"""`cancel`, Ctrl-C and `gc` end every process of a run, and a full disk is named, whatever else has gone wrong."""

import json
import os
import shutil
import signal

import psutil
import pytest
from faults import fill, small_disk, strike
from sites import shell
from workspaces import by_id, is_alive, states, wait_until

from launcher.base.files import try_lock

# The hermit has left its parent, its session, its environment and its files, and ignores SIGTERM.
TREE = """
    (env -i setsid /bin/bash -c 'trap "" TERM; echo $$ > hermit; exec /bin/sleep 600' <&- >&- 2>&- &)
    echo $PPID > worker; ps -o ppid= $PPID > supervisor; echo $$ > child
    sleep 600
"""
ROLES = ("supervisor", "worker", "child", "hermit")
CANCELLED = {"a": "cancelled", "b": "cancelled"}


def write_spec(workspace, script=TREE, **keys):
    workspace.write("job.sh", script)
    steps = {"a": {"command": ["bash", "job.sh"], **keys}, "b": shell("true", needs=["a"])}
    workspace.write("spec.yaml", json.dumps({"resources": {"grace": "0.3s"}, "steps": steps}))


def tree_of(workspace):
    return {role: psutil.Process(int(workspace.read(role))) for role in ROLES}


def start_tree(workspace, **keys):
    write_spec(workspace, **keys)
    return workspace.json("run", "spec.yaml", "--detach")["run"], tree_of(workspace)


def living(tree):
    return [role for role, process in tree.items() if is_alive(process.pid)]


def orphan(tree):
    strike([tree["supervisor"], tree["worker"]], signal.SIGKILL)
    wait_until(lambda: living(tree) == ["hermit"])


@pytest.fixture
def disk(workspace):
    if os.geteuid():
        pytest.skip("mounting a small disk needs root")
    with small_disk(workspace.path / ".launch"):
        yield workspace.path / ".launch"
        workspace.cancel_all()


@pytest.mark.parametrize("stopped", [["supervisor"], ["worker"], ROLES], ids="+".join)
def test_cancel_ends_stopped_processes(workspace, stopped):
    _, tree = start_tree(workspace)
    strike([tree[role] for role in stopped], signal.SIGSTOP)
    assert states(workspace.json("cancel")) == CANCELLED and living(tree) == []


def test_ctrl_c_ends_stopped_processes(workspace):
    write_spec(workspace)
    waiting = workspace.start("run", "spec.yaml", "--json")
    strike((tree := tree_of(workspace)).values(), signal.SIGSTOP)
    waiting.send_signal(signal.SIGINT)
    assert states(json.loads(waiting.communicate(timeout=120)[0])) == CANCELLED
    assert waiting.returncode == 130 and living(tree) == []


def test_a_stopped_child_gets_to_save_its_work(workspace):
    write_spec(workspace, "trap 'echo saved > checkpoint; exit' TERM; echo $$ > child; sleep 600 & wait")
    workspace.launch("run", "spec.yaml", "resources.grace=1m", "--detach")
    os.kill(int(workspace.read("child")), signal.SIGSTOP)
    workspace.launch("cancel")
    assert (workspace.path / "checkpoint").exists()


@pytest.mark.parametrize("supervisor", ["alive", "dead"])
def test_cancel_kills_a_worker_that_is_stuck(workspace, supervisor):
    """The worker checks its input's seal after its child. A pipe that nobody writes to blocks, as a hung disk does."""
    write_spec(workspace, env={"INPUT": "${output:first}"})
    workspace.json("run", "spec.yaml", "steps.first={command: [echo], cache: true}", "--detach")
    tree, (seal,) = tree_of(workspace), workspace.path.glob(".launch/cache/v1/*.seal")
    seal.unlink()
    os.mkfifo(seal)
    if supervisor == "dead":
        tree["supervisor"].kill()
    result = workspace.launch("cancel", "--json")
    assert states(json.loads(result.stdout)) == CANCELLED | {"first": "succeeded"} and living(tree) == []
    assert "Waiting for run" in result.stderr


@pytest.mark.parametrize("verb", ["cancel", "gc"])
def test_what_a_dead_supervisor_and_worker_left_is_ended(workspace, verb):
    run, tree = start_tree(workspace)
    orphan(tree)
    workspace.launch("gc", run, "--dry-run")
    assert workspace.json("status")["state"] == "failed" and living(tree) == ["hermit"]
    document = workspace.json(verb, run)
    assert living(tree) == []
    assert verb == "gc" or states(document) == states(workspace.json("status")) == CANCELLED


def test_a_waiting_run_ends_what_its_dead_supervisor_left(workspace):
    write_spec(workspace)
    waiting = workspace.start("run", "spec.yaml")
    tree = tree_of(workspace)
    strike([tree["supervisor"], tree["worker"]], signal.SIGKILL)
    assert "left behind" in waiting.communicate(timeout=120)[1] and living(tree) == []


def test_cancel_spares_another_run_of_the_same_cached_step(workspace):
    first, left = start_tree(workspace, cache=True)
    orphan(left)
    for role in ROLES:
        (workspace.path / role).unlink()
    second, tree = start_tree(workspace, cache=True)
    workspace.launch("cancel", first)
    assert living(left) == [] and living(tree) == list(ROLES)
    assert workspace.json("status", second)["state"] == "running"


def test_cancel_spares_the_run_of_which_its_own_is_a_copy(workspace):
    _, tree = start_tree(workspace)
    shutil.copytree(workspace.path / ".launch", workspace.path / "copy")
    workspace.env["LAUNCH_HOME"] = str(workspace.path / "copy")
    assert "already ended" in workspace.launch("cancel").stderr and living(tree) == list(ROLES)
    del workspace.env["LAUNCH_HOME"]


@pytest.mark.slow
def test_cancel_gives_up_aloud_on_a_run_whose_processes_are_elsewhere(workspace):
    write_spec(workspace, "true")
    run = workspace.json("run", "spec.yaml")["run"]
    with try_lock(workspace.path / ".launch/runs" / run / "supervisor.lock"):
        assert "on the host and as the user that started it" in workspace.launch("cancel", status=2).stderr


@pytest.mark.parametrize("what", ["space", "inodes"])
def test_cancel_works_on_a_full_disk(workspace, disk, what):
    _, tree = start_tree(workspace)
    fill(disk, what)
    assert states(workspace.json("cancel")) == states(workspace.json("status")) == CANCELLED and living(tree) == []
    shutil.rmtree(disk / "ballast")
    workspace.write("job.sh", "true")
    assert workspace.json("resume")["state"] == "succeeded"


@pytest.mark.parametrize("backend", ["slurm", "modal"])
def test_cancel_reaches_a_scheduler_with_no_inodes_left(request, workspace, backend):
    if os.geteuid():
        pytest.skip("mounting a small disk needs root")
    site = request.getfixturevalue(backend)
    with small_disk(disk := workspace.path / ".launch", inodes=3000, kib=20_000):
        worker = site.start_checkpointing()
        fill(disk, "inodes")
        workspace.env["TMPDIR"] = str(disk)
        assert states(workspace.json("cancel")) == CANCELLED
        wait_until(lambda: not is_alive(worker))


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("head -c 9000000 /dev/zero > $LAUNCH_OUTPUT/model", "The disk is full."),
        ("head -c 9000000 /dev/zero > $LAUNCH_OUTPUT/model; true", "The disk is full."),
        # What is left is enough for the status, so only the worker's own trial can tell.
        ("cd $LAUNCH_OUTPUT; head -c 9000000 /dev/zero > m 2>&-; truncate -s -20000 m; false", "The disk is full."),
        ("cd $LAUNCH_OUTPUT; seq 2000 | xargs touch 2>&-", "no inodes left"),
    ],
)
def test_a_full_disk_is_named(workspace, disk, script, why):
    write_spec(workspace, script)
    for document in (workspace.json("run", "spec.yaml", status=1), workspace.json("status")):
        task = by_id(document)["a"]
        assert states(document) == {"a": "failed", "b": "skipped"}
        assert (task["cause"], task["attempts"]) == ("failed", 1) and why in task["diagnosis"]["why"]
