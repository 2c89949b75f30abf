"""Seeded trials in which a run on the Modal test server meets a fault, and must still reach the undisturbed result."""

import json
import random
import time
from pathlib import Path

from modal_server import modal_for
from sites import Site
from workspaces import Workspace, by_id, wait_until

FAULTS = (
    "submitter",
    "preempted worker",
    "slowly preempted worker",
    "killed worker",
    "preempted coordinator",
    "killed coordinator",
    "refused requests",
    "lost answers",
    "killed after a partial commit",
    "cancel",
)
# Those that stop a running step, which then has to start once more.
MAY_REPEAT = ("preempted worker", "slowly preempted worker", "killed worker", "killed after a partial commit", "cancel")

# It writes its result a line at a time, so half of it, or a second writer, would show. $NOTES is not on the volume.
JOB = """
    name=$1; shift
    [ -e "$NOTES/slow" ] && trap '' TERM
    echo "$name" >> "$NOTES/starts"
    : > "$LAUNCH_OUTPUT/result"
    for line in 1 2 3 4; do echo "$name $line" >> "$LAUNCH_OUTPUT/result"; sleep 0.05; done
    while [ -e "$NOTES/hold-$name" ]; do sleep 0.05; done
    for input in "$@"; do cat "$input/result" >> "$LAUNCH_OUTPUT/result" || exit 1; done
"""
STEPS = {
    "a": {"command": ["bash", "job.sh", "a"], "cache": True},
    "b": {"command": ["bash", "job.sh", "b", "${output:a}"]},
}
RESULTS = {
    step: "".join(f"{name} {line}\n" for name in names for line in range(1, 5))
    for step, names in {"a": "a", "b": "ba"}.items()
}
REQUESTS = ("VolumeCommit", "VolumeReload", "FunctionMap", "FunctionGetOutputs")


def trial(folder, fault, seed):
    """Returns whether the fault struck before the run had ended."""
    for name in ("project", "notes"):
        (folder / name).mkdir()
    with Workspace(folder / "project") as workspace, modal_for(workspace, folder / "server") as service:
        Site(workspace, "modal", service, mount=str(service.volume))
        workspace.write("job.sh", JOB)
        workspace.write("spec.yaml", json.dumps({"env": {"NOTES": str(folder / "notes")}, "steps": STEPS}))
        try:
            return Trial(workspace, service, folder / "notes", random.Random(seed)).run(fault)
        finally:
            workspace.cancel_all()


class Trial:
    def __init__(self, workspace, service, notes, generator):
        self.workspace, self.service, self.notes, self.generator = workspace, service, notes, generator
        self.step = generator.choice(list(STEPS))
        service.background_seconds = generator.choice([0.3, 1, 5])

    def starts(self):
        path = self.notes / "starts"
        return path.read_text().split() if path.exists() else []

    def run(self, fault):
        workspace, hold = self.workspace, self.notes / f"hold-{self.step}"
        if fault in MAY_REPEAT:
            hold.touch()
        if fault == "slowly preempted worker":
            (self.notes / "slow").touch()
        self.submitter = workspace.start("run", "spec.yaml", "--on", "modal", "--no-check", "--json")
        try:
            struck = self._stop_step(fault, hold) if fault in MAY_REPEAT else self._disturb(fault)
            output, errors = self.submitter.communicate(timeout=400)
        finally:
            self.submitter.kill()
        assert "Traceback" not in errors, errors
        if fault == "submitter" and struck:
            document = self._take_over()
        elif fault == "cancel":
            assert json.loads(output)["state"] == "cancelled", output
            document = workspace.json("resume")
        else:
            assert self.submitter.returncode == 0, output + errors
            document = json.loads(output)
        assert document["state"] == "succeeded", document
        fetched = by_id(workspace.json("fetch"))
        assert {step: Path(task["output"], "result").read_text() for step, task in fetched.items()} == RESULTS
        for step in STEPS:
            most = 1 + (fault in MAY_REPEAT and step == self.step)
            assert 1 <= self.starts().count(step) <= most, self.starts()
        return struck

    def _wait(self, condition):
        wait_until(lambda: condition() or self.submitter.poll() is not None, 400)

    def _stop_step(self, fault, hold):
        service = self.service
        self._wait(lambda: self.step in self.starts())
        time.sleep(self.generator.uniform(0, 1))
        (call,) = service.running("work")
        container = call.process
        if fault == "cancel":
            assert self.workspace.json("cancel")["state"] == "cancelled"
            assert not [each for each in call.processes() if "job.sh" in each.cmdline()]
            self.submitter.wait(400)
        elif fault == "killed worker":
            service.kill(call)
        elif fault == "killed after a partial commit":
            # The status that says "succeeded" reaches the volume, and the output never does.
            service.in_background, service.commit_seconds = lambda name: name.endswith("status.json"), 600
            hold.unlink()
            (status,) = service.volume.glob(f"runs/*/tasks/{self.step}")
            self._wait(lambda: (path := status / "status.json").exists() and '"succeeded"' in path.read_text())
            service.commit_seconds = 0
            call.is_preempted = self.generator.random() < 0.5
            service.kill(call)
        else:
            service.notice_seconds = 1 if "slowly" in fault else 30
            service.preempt(call)
        wait_until(lambda: container.returncode is not None)
        hold.unlink(missing_ok=True)
        return True

    def _disturb(self, fault):
        """The moment is counted from a request that the server gets, so that it suits a machine of any speed."""
        service, generator = self.service, self.generator
        moments = [
            ("FunctionMap", 1),
            ("FunctionMap", 2),
            ("FunctionMap", 3),
            ("VolumeCommit", generator.randint(1, 9)),
        ]
        if fault == "submitter":
            moments = [("VolumeGetOrCreate", 1), ("AppCreate", 1), ("FunctionMap", 1), ("FunctionMap", 2)]
        elif "coordinator" in fault:
            moments = moments[1:]
        method, count = generator.choice(moments)
        self._wait(lambda: len(service.sent(method)) >= count)
        time.sleep(generator.choice([0, generator.uniform(0, 0.5)]))
        if self.submitter.poll() is not None:
            return False
        if fault == "submitter":
            self.submitter.kill()
            return True
        if "coordinator" in fault:
            calls = service.running("coordinate")
            for call in calls:
                (service.kill if "killed" in fault else service.preempt)(call)
            return bool(calls)
        counts = service.refusals if fault == "refused requests" else service.lost_answers
        counts.update({method: generator.randint(1, 2) for method in REQUESTS})
        before = counts.total()
        self._wait(lambda: counts.total() < before)
        return counts.total() < before

    def _take_over(self):
        """From another process. A run that is reported as ended must have started nothing."""
        document = self.workspace.finished()
        if document["state"] == "succeeded":
            return document
        assert not self.starts() and not self.service.running("work"), document
        return self.workspace.json("resume")
