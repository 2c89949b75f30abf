"""A command's latest values while it runs, and the notification at a run's end."""

import json

import psutil
import pytest
from experiments import on_every_backend, site_for
from sites import shell
from workspaces import wait_until

NOTIFY = ["sh", "-c", 'cat > document; echo "$LAUNCH_RUN $LAUNCH_NAME $LAUNCH_STATE" >> notified']
LOGGING = """printf '{"step": 1, "loss": 9, "val": 3}\\n{"step": 20, "loss": 0.25}\\n{"step": 3' > ${output}/curves.jsonl; sleep 99"""


def with_notification(workspace, command):
    path = workspace.path / "config/launch/site.yaml"
    workspace.write(path, json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {"notify": command}))


@on_every_backend
def test_a_detached_run_shows_its_curves_and_notifies_of_its_end(request, workspace, backend):
    site = site_for(request, workspace, backend)
    with_notification(workspace, NOTIFY)
    run = site.run({"name": "long", "steps": {"a": shell(LOGGING)}}, "--detach")["run"]
    progress = wait_until(lambda: workspace.json("status")["tasks"][0]["progress"])
    assert (progress["done"], progress["values"]) == (20, {"loss": 0.25, "val": 3})
    assert "step 20 loss=0.25 val=3" in workspace.launch("status").stdout and not (workspace.path / "notified").exists()
    workspace.launch("cancel")
    assert workspace.read("notified") == f"{run} long cancelled"
    assert json.loads((workspace.path / "document").read_text())["tasks"][0]["state"] == "cancelled"


def test_each_submission_notifies_once(workspace):
    with_notification(workspace, NOTIFY)
    workspace.write("spec.yaml", json.dumps({"steps": {"a": shell("test $LAUNCH_ATTEMPT = 2", cache=True)}}))
    workspace.launch("run", "spec.yaml", status=1)
    workspace.launch("resume"), workspace.launch("resume"), workspace.launch("run", "spec.yaml")
    wait_until(lambda: not watchers(workspace))
    assert [line.split()[2] for line in workspace.read("notified").splitlines()] == ["failed", "succeeded", "succeeded"]


def watchers(workspace):
    commands = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if f"notifying {workspace.path}" in command]


def test_a_notification_that_fails_is_reported_and_does_not_fail_the_run(workspace):
    with_notification(workspace, ["sh", "-c", "echo no network; exit 7"])
    assert "`notify` command exited with status 7" in workspace.launch("run", "--", "true").stderr
    assert "no network" in next(workspace.path.glob(".launch/runs/*/notify.log")).read_text()


@pytest.mark.parametrize(
    ("command", "message"), [("curl x", "expected a list"), (["no-such-program"], "there is no program")]
)
def test_a_bad_notification_is_refused_before_the_run(workspace, command, message):
    with_notification(workspace, command)
    assert f"site.yaml:1: notify: {message}" in workspace.launch("run", "--", "true", status=2).stderr
