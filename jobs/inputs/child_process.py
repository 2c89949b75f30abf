"""Asking a child process what only JAX or transformers can tell, when a run is planned. Each answer is kept on disk."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from launcher.lane import LaneError

from ..packages import PACKAGES
from .hub_assets import remembered

_PACKAGE = str(__package__).partition(".")[0]


def ask_child(function: str, argument: str, depends_on: object) -> object:
    """The JSON that `function`, as in "model.shapes.describe", returns for `argument`. Its `LaneError` is raised here.

    The answer is reused for as long as `depends_on`, the lanes' code and their libraries stay the same.
    """
    return remembered([function, depends_on, _code_digest()], lambda: _ask(function, argument))


def _ask(function: str, argument: str) -> object:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", "-m", __name__, function, argument, str(reply_file := Path(scratch, "reply"))]
        child = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, check=False)
        if child.returncode:
            last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise LaneError(f"cannot inspect {argument} ({last_line or f'exit status {child.returncode}'}).")
        reply = json.loads(reply_file.read_bytes())
    if "error" in reply:
        raise LaneError(reply["error"])
    return reply["answer"]


@cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + str([*map(version, PACKAGES)]).encode()).hexdigest()


def _answer(function: str, argument: str, reply_file: str) -> None:
    module, _, name = function.rpartition(".")
    try:
        reply = {"answer": getattr(import_module(f"{_PACKAGE}.{module}"), name)(argument)}
    except LaneError as error:
        reply = {"error": str(error)}
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
