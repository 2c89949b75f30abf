"""A run's whole life from Python, with no command line."""

import json
from pathlib import Path

import pytest
from workspaces import is_alive

from launcher.base.errors import LaunchError
from launcher.control.garbage import collect_garbage
from launcher.control.handle import RunHandle
from launcher.control.requests import JobRequest
from launcher.control.resuming import ResumeRequest, resume
from launcher.control.submitting import plan, submit
from launcher.store.records import State

# The backend leaves its supervisor running on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:subprocess .* is still running:ResourceWarning")

WAITS_ONCE = "[ -e $LAUNCH_OUTPUT/pid ] || { echo $$ | tee pid > $LAUNCH_OUTPUT/pid; exec sleep 600; }; echo resumed"


@pytest.fixture(autouse=True)
def in_the_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace.path)
    monkeypatch.delenv("LAUNCH_HOME", raising=False)


def test_a_run_is_submitted_cancelled_resumed_fetched_and_removed(workspace, capsys):
    steps = {"a": {"command": ["sh", "-c", WAITS_ONCE]}, "b": {"command": ["true"], "needs": ["a"]}}
    request, said = JobRequest(spec=workspace.write("spec.yaml", json.dumps({"steps": steps}))), []
    assert [planned.task.id for planned in plan(request, said.append).tasks] == ["a", "b"]

    handle = submit(request, said.append)
    pid = int(workspace.read("pid"))
    with pytest.raises(LaunchError, match="still running"):
        collect_garbage([handle.run.id], None, said.append)
    handle.cancel()
    assert handle.state == State.CANCELLED and not is_alive(pid)

    handle = resume(handle.run, ResumeRequest(), said.append)
    *_, (_, log) = handle.logs(handle.select("a"), follow=True)
    list(handle.watch())
    assert "resumed" in log.read_text() and RunHandle.open(None, said.append).state == State.SUCCEEDED
    assert (handle.fetch(handle.select("a"), Path("copy"))["a"] / "pid").read_text() == f"{pid}\n"

    assert handle.run.folder in [removed.path for removed in collect_garbage([handle.run.id], None, said.append)]
    assert f"Run {handle.run.id}: 2 tasks, 0 cached" in said and capsys.readouterr() == ("", "")
