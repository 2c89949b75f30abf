"""Handing a terminal's script to a second SSH session, which has the terminal that the agent lacks."""

import os
import re
import shlex
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...base.files import private_folder

# These describe the session, and the new one has its own.
_OF_THE_SESSION = re.compile(r"TERM|SSH_.*|SHLVL|(OLD)?PWD|_|.*\W.*|\d.*")


def offer_script(command: Sequence[str], environment: Mapping[str, str]) -> Path:
    """A named pipe from which `sh` can read the script once. So the secrets in it are in no file and no command."""
    kept = {name: value for name, value in environment.items() if not _OF_THE_SESSION.fullmatch(name)}
    lines = [*(f"export {name}={shlex.quote(value)}" for name, value in kept.items()), f"exec {shlex.join(command)}\n"]
    pipe = private_folder("launch-ssh") / f"terminal-{os.urandom(8).hex()}"
    os.mkfifo(pipe, 0o600)

    def write() -> None:
        with pipe.open("wb") as file:
            pipe.unlink()
            file.write(os.fsencode("\n".join(lines)))

    threading.Thread(target=write, daemon=True).start()
    return pipe
