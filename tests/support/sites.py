"""A workspace's view of one remote backend."""

import json

from workspaces import wait_until

# Runs until it is told to stop, takes a second over a checkpoint, and finishes on the next attempt.
CHECKPOINTING = """
    cd "$LAUNCH_OUTPUT"
    [ -e saved ] && { echo "resumed from $(cat saved)"; exit; }
    trap 'sleep 1; echo checkpoint > saved; exit 0' TERM
    echo "started $PPID"
    while true; do sleep 0.1; done
"""


class Site:
    def __init__(self, workspace, name, handle, **settings):
        self.workspace, self.name, self.handle, self.settings = workspace, name, handle, settings
        self.configure()

    def configure(self, **settings):
        self.workspace.write("config/launch/site.yaml", json.dumps({"sites": {self.name: self.settings | settings}}))

    def run(self, spec, *arguments, status=0):
        self.workspace.write("spec.yaml", json.dumps(spec))
        return self.workspace.json("run", "spec.yaml", "--on", self.name, "--no-check", *arguments, status=status)

    def start_checkpointing(self, **options):
        """Returns the worker's pid."""
        self.workspace.write("job.sh", CHECKPOINTING)
        self.run(
            {"steps": {"a": {"command": ["bash", "job.sh"], **options}, "b": {"command": ["true"], "needs": ["a"]}}},
            "--detach",
        )
        return int(wait_until(lambda: self.workspace.launch("logs", "a").stdout).split()[1])


def shell(script, **keys):
    return {"command": ["bash", "-c", script], **keys}
