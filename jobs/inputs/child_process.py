"""Asking a child process what only JAX or transformers can tell, when a run is planned."""

import atexit
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from launcher.lane import LaneError

from ..packages import PACKAGES
from .hub_assets import remembered
from .library import would_hide_torch

_PACKAGE = str(__package__).partition(".")[0]
# With fewer cores, a question that is asked early only slows the others down.
_CORES_TO_ASK_EARLY = 4


def ask_child(function: str, argument: str, depends_on: object) -> object:
    """The JSON that `function`, as in "model.shapes.describe", returns for `argument`. Its `LaneError` is raised here.

    The answer is kept on disk, for as long as `depends_on`, the lanes' code and their libraries stay the same.
    """
    return remembered([function, depends_on, _code_digest()], lambda: _ask(function, argument))


def ask_transformers(function: str, *arguments: str) -> object:
    """Calls a function that uses transformers and returns JSON: in this process, unless that would hide PyTorch."""
    return _ask(function, *arguments) if would_hide_torch() else _call(function, *arguments)


def ask_early(question: Callable[[], object]) -> None:
    """Starts in the background on a remembered answer that will probably be wanted, if there are cores to spare."""

    def ask() -> None:
        # Whoever wants the answer asks again, and gets the error then.
        with suppress(Exception):
            question()

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores >= _CORES_TO_ASK_EARLY:
        threading.Thread(target=ask, daemon=True).start()


def _ask(function: str, *arguments: str) -> object:
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            "-P",
            "-m",
            __name__,
            str(reply_file := Path(scratch, "reply")),
            function,
            *arguments,
        ]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            # An answer that was asked for early may never be wanted.
            atexit.register(child.kill)
            _, errors = child.communicate()
            atexit.unregister(child.kill)
        if child.returncode:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise LaneError(f"cannot inspect {arguments[0]} ({last_line or f'exit status {child.returncode}'}).")
        reply = json.loads(reply_file.read_bytes())
    if "error" in reply:
        raise LaneError(reply["error"])
    return reply["answer"]


@cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + str([*map(version, PACKAGES)]).encode()).hexdigest()


def _call(function: str, *arguments: str) -> object:
    module, _, name = function.rpartition(".")
    return getattr(import_module(f"{_PACKAGE}.{module}"), name)(*arguments)


def _answer(reply_file: str, function: str, *arguments: str) -> None:
    try:
        reply = {"answer": _call(function, *arguments)}
    except LaneError as error:
        reply = {"error": str(error)}
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
    # Tearing down JAX or a large tokenizer takes a good part of a second, which the parent would wait for.
    os._exit(0)
