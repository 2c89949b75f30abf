"""The srun command that opens a terminal on an allocation of its own."""

import json
import math
import os
import shlex
import sys

from ...base.typed import unstructure
from ..backend import Terminal
from .arrays import longest_seconds, placement_options
from .cluster import Placement
from .options import merge_options
from .settings import Settings

# A task's own time limit is often too short to debug it in.
_SHORTEST_SECONDS = 3600


def srun_terminal(terminal: Terminal, placement: Placement, settings: Settings) -> list[str]:
    resources = terminal.resources
    options = placement.options or merge_options(resources, settings)
    wanted = max(_SHORTEST_SECONDS, options.seconds or 0, resources.time.seconds if resources.time else 0)
    seconds = min(wanted, longest_seconds(placement, settings))
    given = placement_options(placement, options) | {
        "partition": placement.partition,
        "time": "0" if seconds == math.inf else str(math.ceil(seconds / 60)),
    }
    flags = [
        f"--{name}" if value == "true" else f"--{name}={value}"
        for name, value in given.items()
        if value not in (None, "", "false")
    ]
    shell = shlex.join([sys.executable, "-P", "-m", "launcher.backends.terminal", json.dumps(unstructure(terminal))])
    script = "\n".join(["set -e", *settings.setup, f"exec {shell}"])
    own = ["--job-name=launch-shell", "--nodes=1", "--ntasks=1", "--export=ALL", *["--pty"] * os.isatty(0)]
    return ["srun", *own, *flags, "bash", "-c", script]
