"""Seeded trials in which a run over SSH loses its link or its submitter, and must still reach the undisturbed result."""

import json
import random
import time
from pathlib import Path

from modal_faults import JOB, RESULTS, STEPS
from sites import Site
from ssh_server import running_box
from workspaces import Workspace, by_id, wait_until

FAULTS = (
    "cut while submitting",
    "cut while running",
    "cut again and again",
    "silent link",
    "submitter",
    "cut while cancelling",
    "cut while fetching",
)
# About what the first submission to a box moves, with the launcher itself, and what a `cancel` or a `fetch` does.
SUBMISSION_BYTES, COMMAND_BYTES, FETCH_BYTES = 1_500_000, 9_000, 50_000


def trial(folder, fault, seed):
    """Returns whether the fault struck before the run had ended."""
    for name in ("project", "notes"):
        (folder / name).mkdir(parents=True)
    with Workspace(folder / "project") as workspace, running_box(workspace, folder / "box") as box:
        Site(workspace, "ssh", box, **box.settings)
        if fault == "silent link":
            box.write_config(ServerAliveInterval=1, ServerAliveCountMax=2, ConnectTimeout=3)
        workspace.write("job.sh", JOB)
        workspace.write("spec.yaml", json.dumps({"env": {"NOTES": str(folder / "notes")}, "steps": STEPS}))
        return Trial(workspace, box.relay, folder / "notes", random.Random(seed)).run(fault)


class Trial:
    def __init__(self, workspace, relay, notes, generator):
        self.workspace, self.relay, self.notes, self.generator = workspace, relay, notes, generator
        self.step = generator.choice(list(STEPS))
        self.hold = notes / f"hold-{self.step}"

    def starts(self):
        path = self.notes / "starts"
        return path.read_text().split() if path.exists() else []

    def run(self, fault):
        self.hold.touch()
        if fault == "cut while submitting":
            self.relay.bytes_until_cut = self.generator.randrange(SUBMISSION_BYTES)
        self.submitter = self.workspace.start("run", "spec.yaml", "--on", "ssh", "--json")
        try:
            struck = self._disturb(fault)
            self.hold.unlink(missing_ok=True)
            self.relay.mend()
            output, errors = self.submitter.communicate(timeout=400)
        finally:
            self.submitter.kill()
        assert "Traceback" not in errors, errors
        if fault not in ("cut while submitting", "submitter", "cut while cancelling"):
            assert self.submitter.returncode == 0, output + errors
        self._take_over(fault)
        if fault == "cut while fetching":
            struck = self._cut_during("fetch", FETCH_BYTES)
        fetched = by_id(self.workspace.json("fetch"))
        assert {step: Path(task["output"], "result").read_text() for step, task in fetched.items()} == RESULTS
        for step in STEPS:
            most = 1 + (fault == "cut while cancelling" and step == self.step)
            assert 1 <= self.starts().count(step) <= most, self.starts()
        return struck

    def _wait(self, condition):
        wait_until(lambda: condition() or self.submitter.poll() is not None, 400)

    def _disturb(self, fault):
        relay, generator = self.relay, self.generator
        if fault == "cut while submitting":
            self._wait(lambda: not relay.is_up or self.step in self.starts())
            return not relay.is_up
        if fault == "submitter":
            sent = generator.randrange(SUBMISSION_BYTES)
            self._wait(lambda: relay.bytes_to_box > sent or self.step in self.starts())
            time.sleep(generator.uniform(0, 0.5))
            self.submitter.kill()
            return True
        self._wait(lambda: self.step in self.starts())
        time.sleep(generator.uniform(0, 0.5))
        if fault == "cut while cancelling":
            return self._cut_during("cancel", COMMAND_BYTES)
        if fault == "cut again and again":
            self.hold.unlink()
            for _ in range(5):
                relay.cut()
                time.sleep(generator.uniform(0, 0.5))
                relay.mend()
                time.sleep(generator.uniform(0, 1.5))
        elif fault != "cut while fetching":
            relay.is_silent = fault == "silent link"
            if not relay.is_silent:
                relay.cut()
            assert self.workspace.json("status")["state"] == "unknown"
            self.hold.unlink()
            wait_until(lambda: "b" in self.starts())
            assert self.submitter.poll() is None
        return True

    def _cut_during(self, verb, most_bytes):
        """The command may get through or say that it did not, but may not hang or crash."""
        self.relay.bytes_until_cut = self.generator.randrange(most_bytes)
        with self.workspace.start(verb) as command:
            wait_until(lambda: not self.relay.is_up or command.poll() is not None)
            struck = not self.relay.is_up
            time.sleep(self.generator.uniform(0, 1))
            self.relay.mend()
            _, errors = command.communicate(timeout=120)
        assert command.returncode in (0, 3) and "Traceback" not in errors, errors
        return struck

    def _take_over(self, fault):
        """From another process. Unless it was cancelled, a run that has ended short must have started nothing."""
        workspace = self.workspace
        if not workspace.json("ls")["runs"]:
            workspace.launch("run", "spec.yaml", "--on", "ssh")
        if (document := workspace.finished())["state"] != "succeeded":
            assert document["state"] == "cancelled" if "cancel" in fault else not self.starts(), document
            workspace.launch("resume")
