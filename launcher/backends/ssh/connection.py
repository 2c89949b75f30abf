"""The `ssh` command line for a site, and what its failures mean. No option here touches the checking of host keys."""

import os
import re
import shlex
import shutil
import subprocess
from functools import cached_property

from ...base.errors import Refusal
from ...base.files import private_folder
from ...base.programs import ask
from ...store.digests import digest_of
from ..route import Route

# The exit status of ssh when it failed itself, and not the command that it ran.
SSH_FAILED = 255

_CONFIG_SECONDS = 60
# Each applies only where the user's config leaves the option at one of these values, as `ssh -G` prints them.
_UNSET = (None, "none", "no", "false", "0")
_DEFAULTS = {"ControlMaster": "auto", "ControlPersist": "10m", "ConnectTimeout": "20", "ServerAliveInterval": "10"}
_MOST_LINES_QUOTED = 3


class Unreachable(Refusal):
    """There is no link to the machine, so nothing is known of what goes on there."""


class Connection:
    def __init__(self, route: Route) -> None:
        self._destination = str(route.host)
        self._config = ["-F", route.ssh_config] if route.ssh_config else []
        self.host = self._destination.removeprefix("ssh://")

    @cached_property
    def _options(self) -> list[str]:
        """With these, all of the user's `launch` commands share one connection to the host."""
        if not shutil.which("ssh"):
            raise Unreachable(f"{self.host} is reached with ssh, which is not on PATH. Install OpenSSH's client.")
        answer = ask(["ssh", *self._config, "-G", "--", self._destination], os.environ, _CONFIG_SECONDS)
        if answer.status:
            raise self.failure(answer.stderr)
        configured = {name: value for name, _, value in (line.partition(" ") for line in answer.stdout.splitlines())}
        socket = private_folder("launch-ssh") / f"{digest_of(self._config)[:8]}-%C"
        wanted = {**_DEFAULTS, "ControlPath": str(socket)}
        added = [f"-o{name}={value}" for name, value in wanted.items() if configured.get(name.lower()) in _UNSET]
        return [*self._config, *added, "-oRemoteCommand=none"]

    def command(self, remote_command: str, *options: str) -> list[str]:
        """The user's shell on the host reads `remote_command`, so it must hold none of the user's text."""
        return ["ssh", *self._options, *options, "--", self._destination, remote_command]

    def log_in(self) -> None:
        """Opens the shared connection while ssh has the terminal, to ask for a password or about a new host's key."""
        result = subprocess.run(self.command("true", "-n", "-T"), capture_output=True, errors="replace", check=False)
        if result.returncode == SSH_FAILED:
            raise self.failure(result.stderr)

    def failure(self, errors: str) -> Unreachable:
        """From what ssh printed."""
        by_hand = shlex.join(["ssh", *self._config, self._destination])
        if "IDENTIFICATION HAS CHANGED" in errors:
            problem = f"{self.host} has another host key than the one that ssh knows"
            return Unreachable(f"{problem}. Find out why before you trust it: `{by_hand}` says more.")
        if "Host key verification failed" in errors:
            return Unreachable(f"ssh does not know the host key of {self.host}. Run `{by_hand}` once, and check it.")
        if refusal := re.search(r"Permission denied \(.*\)|Too many authentication failures", errors):
            fix = f"Add your key with `ssh-add` or `ssh-copy-id`, until `{by_hand}` works."
            return Unreachable(f"{self.host} refused the login: {refusal[0]}. {fix}")
        return Unreachable(f"cannot reach {self.host}: {last_lines(errors)}. Check that `{by_hand}` works.")


def last_lines(errors: str) -> str:
    lines = [line.strip().rstrip(".") for line in errors.splitlines() if line.strip()]
    return "; ".join(lines[-_MOST_LINES_QUOTED:]) or "the connection was closed"
