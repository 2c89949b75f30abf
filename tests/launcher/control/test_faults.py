"""A trial of each fault, and `gc`. benchmarks/many_faults.py runs 200."""

import json
import os
import shutil
from pathlib import Path

import pytest
from faults import FAULTS, trial
from workspaces import ROOT, by_id, is_alive, states, wait_until

STORED = ROOT / "tests/stored"
CACHED = "vars: {word: one}\nsteps: {a: {command: [sh, -c, 'echo ${vars.word} > $LAUNCH_OUTPUT/word'], cache: true}}"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_recovers(tmp_path, fault):
    if "full disk" in fault and os.geteuid():
        pytest.skip("mounting a small disk needs root")
    # A fault can come too late to strike, and then proves nothing.
    assert any(trial(tmp_path / str(seed), fault, f"{fault} {seed}") for seed in range(5))


def test_a_process_that_outlived_its_worker_and_supervisor_is_ended_before_the_next_attempt(workspace):
    script = "[ -e stray ] && exit; sleep 1000 & echo $! $PPID $(ps -o ppid= $PPID) > stray; wait"
    workspace.write("spec.yaml", json.dumps({"steps": {"a": {"command": ["bash", "-c", script]}}}))
    workspace.launch("run", "spec.yaml", "--detach")
    stray, *launchers = map(int, workspace.read("stray").split())
    for number in (19, 9):
        for pid in launchers:
            os.kill(pid, number)
    assert workspace.finished()["state"] == "failed" and is_alive(stray)
    assert workspace.json("resume")["state"] == "succeeded" and not is_alive(stray)


def test_gc_removes_only_what_no_run_uses(workspace):
    workspace.write("spec.yaml", CACHED)
    first, same, other = (workspace.json("run", "spec.yaml", f"vars.word={word}") for word in ("one", "one", "two"))
    one, two = (Path(document["tasks"][0]["output"]) for document in (first, other))
    assert workspace.json("gc")["removed"] == []
    would = workspace.json("gc", first["run"], other["run"], "--dry-run")
    assert two.is_dir() and workspace.json("gc", first["run"], other["run"]) == would
    assert one.is_dir() and not two.exists() and workspace.json("status")["run"] == same["run"]

    workspace.write("reader.yaml", json.dumps({"steps": {"a": {"command": ["cat", str(one / "word")]}}}))
    workspace.launch("run", "reader.yaml")
    workspace.launch("gc", same["run"])
    assert one.is_dir()
    workspace.launch("gc", "--older-than", "0.001s")
    assert not one.exists() and not list(workspace.path.glob(".launch/runs/*"))


def test_gc_spares_a_running_run_and_all_that_is_not_its_own(workspace):
    precious = workspace.write("outside/precious", "kept")
    link = f"ln -s {precious.parent} $LAUNCH_OUTPUT/link; mkdir $LAUNCH_OUTPUT/shut; touch $LAUNCH_OUTPUT/shut/file; chmod 500 $LAUNCH_OUTPUT/shut"
    workspace.write("spec.yaml", json.dumps({"steps": {"a": {"command": ["sh", "-c", link], "cache": True}}}))
    output = Path(workspace.json("run", "spec.yaml")["tasks"][0]["output"])
    (output.parent / f"command-{'0' * 24}").symlink_to(precious.parent)
    (workspace.path / ".launch/checks").symlink_to(precious.parent)
    notes = workspace.write(".launch/runs/my notes/text", "kept")
    workspace.write("long.yaml", "steps: {a: {command: [sleep, '1000'], cache: true}}")
    running = workspace.json("run", "long.yaml", "--detach")["run"]
    wait_until(lambda: workspace.json("status")["tasks"][0]["state"] == "running")
    assert "still running" in workspace.launch("gc", running, status=2).stderr
    workspace.launch("gc", "--older-than", "0.001s")
    assert not output.exists() and precious.read_text() == notes.read_text() == "kept"
    assert precious.parent.stat().st_mode & 0o055 and workspace.json("status")["state"] == "running"

    records = {path: path.read_bytes() for path in (workspace.path / ".launch/runs" / running).glob("run*.json*")}
    for path in records:
        path.write_text("")
    refused = workspace.launch("gc", running, status=2).stderr
    for path, content in records.items():
        path.write_bytes(content)
    assert "launcher is still running" in refused


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_a_stored_run_of_each_format_opens_and_resumes(workspace, version):
    """It is a finished step, and a failed one that succeeds on its second attempt."""
    shutil.copytree(STORED / version / "home", workspace.path / ".launch")
    (record,) = workspace.path.glob(".launch/runs/*/run.json")
    record.write_text(record.read_text().replace("/WORK", str(workspace.path)))
    tasks = by_id(workspace.json("status"))
    assert (tasks["first"]["metrics"], tasks["second"]["cause"]) == ({"answer": 42}, "failed")
    assert "not yet" in workspace.launch("logs", "second").stdout and workspace.json("gc")["removed"] == []
    assert [task["state"] for task in workspace.json("report")["tasks"]] == ["succeeded", "failed"]
    resumed = workspace.json("resume")
    assert states(resumed) == {"first": "succeeded", "second": "succeeded"}
    assert by_id(resumed)["second"]["metrics"] == {"answer": 42}
