"""Serves the launcher's requests on standard input and output: `agent FOLDER`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_type_hints

from ...backends.ssh.channel import Channel, Dropped
from ...base.errors import LaunchError, Refusal
from ...base.secrets import hide
from ...base.typed import structure
from ...store.home import Home
from .agent import Agent


def main(folder: str) -> None:
    channel = Channel(os.dup(0), os.dup(1))
    # Nothing else may read from the link or write to it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ["PYTHONPATH"] = os.environ.pop("LAUNCH_OWN_PYTHONPATH")
    os.environ["LAUNCH_HOME"] = folder
    agent = Agent(Home(Path(folder)), channel)
    while True:
        request = channel.receive()
        try:
            method = getattr(agent, request["call"])
            kinds = get_type_hints(method)
            arguments = {name: structure(kinds[name], value) for name, value in request["arguments"].items()}
            channel.send(value=method(**arguments))
        except (LaunchError, OSError) as error:
            channel.send(error=hide(str(error)), is_refusal=isinstance(error, Refusal))


if __name__ == "__main__":
    with suppress(Dropped):
        main(sys.argv[1])
