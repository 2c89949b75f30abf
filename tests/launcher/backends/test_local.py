"""The local backend: sharing the machine, detaching, and ending process trees."""

import os
import pty
import signal
import sys

import psutil
import pytest
from workspaces import T4, by_id, is_alive, states, wait_until

from launcher.hardware import host

# A task marks itself as running until it is let go, and notes which others were running when it started.
HOLD = """
    mkdir -p running; touch running/$1
    echo "$CUDA_VISIBLE_DEVICES" > gpus.$1; ls running | wc -l >> widths
    until [ -e go ]; do sleep 0.02; done; sleep 0.2; rm running/$1
"""
SWEEP = "vars: {n: 0}\nsweep: {vars.n: [0, 1, 2, 3]}\nsteps: {a: {command: [bash, hold.sh, '${vars.n}']}}"

# A child, a grandchild that ignores SIGTERM, and a daemon in a session of its own whose parent has gone.
TREE = """
    bash -c 'trap "" TERM; echo $$ > stubborn; exec sleep 600' &
    (setsid bash -c 'echo $$ > daemon; exec sleep 600' &)
    echo $PPID > worker; echo $$ > child
    sleep 600
"""
TREE_SPEC = """
    resources: {grace: 0.3s}
    steps:
      done: {command: [echo]}
      tree: {command: [bash, tree.sh], needs: [done]}
      later: {command: [echo], needs: [tree]}
"""


@pytest.fixture
def sweep(workspace):
    workspace.write("hold.sh", HOLD)
    workspace.write("spec.yaml", SWEEP)
    return workspace


def widest(workspace, *runs):
    workspace.write("go", "")
    assert all(workspace.finished(run)["state"] == "succeeded" for run in runs)
    return max(map(int, workspace.read("widths").split()))


def test_tasks_run_side_by_side_within_the_cpus(sweep):
    cpus = max(1, host.cpu_count() // 2)
    expected = host.cpu_count() // cpus
    run = sweep.json("run", "spec.yaml", f"resources.cpus={cpus}", "--detach")["run"]
    wait_until(lambda: len(list(sweep.path.glob("gpus.*"))) == expected)
    assert widest(sweep, run) == expected


@pytest.mark.parametrize("request_text", ["resources.cpus=9999", "resources.memory=9999T"])
def test_a_task_larger_than_the_machine_runs_alone_and_says_so(sweep, request_text):
    result = sweep.launch("run", "spec.yaml", request_text, "--detach")
    assert "gets all" in result.stderr
    assert widest(sweep, result.stdout.strip()) == 1


def test_a_gpu_has_one_owner_even_across_runs(sweep):
    sweep.fake_gpus(T4)
    runs = [
        sweep.json("run", "spec.yaml", "--gpu", "t4", f"sweep.vars.n={points}", "--detach")["run"]
        for points in ([0, 1], [2, 3])
    ]
    assert widest(sweep, *runs) == 1


def test_a_parents_mask_is_respected(sweep):
    sweep.fake_gpus(T4, T4, T4, T4)
    sweep.env["CUDA_VISIBLE_DEVICES"] = "3,GPU-1a"
    runs = [sweep.json("run", "spec.yaml", "--gpu", "t4", f"vars.n={n}", "--detach")["run"] for n in (0, 1)]
    assert {sweep.read("gpus.0"), sweep.read("gpus.1")} == {"3", "GPU-1a"}
    assert widest(sweep, *runs) == 2
    assert "has 2 x Tesla T4" in sweep.launch("run", "spec.yaml", "--gpu", "t4:3", status=3).stderr


# A program of its own, since a preexec_fn would fork this process with JAX's threads. The tests may be under nohup.
TAKE_TERMINAL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def in_terminal(workspace, *arguments):
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = workspace.start(
        *arguments, before=[sys.executable, "-c", TAKE_TERMINAL], start_new_session=True, **streams
    )
    os.close(terminal)
    return process, screen


def test_a_detached_run_outlives_its_terminal(sweep):
    process, screen = in_terminal(sweep, "run", "spec.yaml", "--detach")
    assert process.wait() == 0
    sweep.read("gpus.0")
    os.close(screen)
    sweep.write("go", "")
    assert sweep.finished()["state"] == "succeeded"


@pytest.fixture
def tree(workspace):
    workspace.write("tree.sh", TREE)
    workspace.write("spec.yaml", TREE_SPEC)
    return workspace


def pids(workspace):
    return [int(workspace.read(name)) for name in ("worker", "child", "stubborn", "daemon")]


CANCELLED = {"done": "succeeded", "tree": "cancelled", "later": "cancelled"}


def test_cancel_ends_the_whole_tree(tree):
    tree.launch("run", "spec.yaml", "--detach")
    started = pids(tree)
    document = tree.json("cancel")
    assert (document["state"], states(document)) == ("cancelled", CANCELLED)
    assert not any(map(is_alive, started))
    tree.write("tree.sh", "true")
    assert tree.json("resume")["state"] == "succeeded"


def test_ctrl_c_ends_the_whole_tree(tree):
    tree.env["TERM"] = "dumb"
    process, screen = in_terminal(tree, "run", "spec.yaml")
    started = pids(tree)
    os.write(screen, b"\x03")
    assert process.wait() == 130
    os.close(screen)
    assert not any(map(is_alive, started))
    assert states(tree.json("status")) == CANCELLED


def test_closing_the_terminal_cancels_an_attached_run(tree):
    process, screen = in_terminal(tree, "run", "spec.yaml")
    started = pids(tree)
    os.close(screen)
    process.wait()
    assert states(tree.finished()) == CANCELLED
    assert not any(map(is_alive, started))


def test_a_finished_child_leaves_nothing_running(tree):
    tree.write(
        "tree.sh", TREE.replace("    sleep 600\n", "    until [ -s stubborn -a -s daemon ]; do sleep 0.02; done\n")
    )
    tree.launch("run", "spec.yaml")
    assert not any(map(is_alive, pids(tree)))


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_a_killed_process_of_ours_is_a_lost_task(tree, victim):
    tree.launch("run", "spec.yaml", "retry.lost=0", "--detach")
    started = pids(tree)
    os.kill(started[0] if victim == "worker" else psutil.Process(started[0]).ppid(), signal.SIGKILL)
    document = tree.finished()
    assert (document["state"], by_id(document)["tree"]["cause"]) == ("failed", "lost")
    assert states(document) == {"done": "succeeded", "tree": "failed", "later": "skipped"}
    assert not any(map(is_alive, started))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_preempted_or_lost_task_is_tried_again(workspace, number):
    script = "if [ $LAUNCH_ATTEMPT = 1 ]; then echo $PPID > worker; sleep 600; fi"
    workspace.write("spec.yaml", f"steps: {{a: {{command: [bash, -c, '{script}']}}}}")
    workspace.launch("run", "spec.yaml", "--detach")
    os.kill(int(workspace.read("worker")), number)
    task = by_id(workspace.finished())["a"]
    assert (task["state"], task["attempts"]) == ("succeeded", 2)


def test_a_child_that_exits_cleanly_when_told_to_stop_has_not_finished(workspace):
    script = 'trap "echo saved > checkpoint; exit 0" TERM; echo up > ready; sleep 600 & wait'
    workspace.write("spec.yaml", f"steps: {{a: {{command: [bash, -c, '{script}'], cache: true}}}}")
    workspace.launch("run", "spec.yaml", "--detach")
    workspace.read("ready")
    assert states(workspace.json("cancel")) == {"a": "cancelled"}
    assert workspace.read("checkpoint") == "saved"
    assert by_id(workspace.json("plan", "spec.yaml"))["a"]["cached"] is False
