"""Calling the site file's `notify` command when a run ends.

A watcher on the submitting machine does it, as `notifying HOME RUN`. A compute node may have no network, and a Modal
container has neither the command nor the user's logins.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext, suppress

from ..base import site
from ..base.errors import BadValue, LaunchError
from ..base.files import try_lock, write_text
from ..base.processes import start_detached
from ..base.secrets import hide, hide_in
from ..base.typed import structure
from ..store.runs import Run
from .documents import run_document
from .handle import RunHandle

_TIMEOUT_SECONDS = 60
_SECONDS_BETWEEN_LOOKS = 1
# It is there once the command has been called for the latest submission, and holds what went wrong, if anything did.
_OUTCOME_FILE = "notified"
_LOG_FILE = "notify.log"


def notification_command() -> tuple[str, ...]:
    """Empty if the site file has none."""
    with site.section("notify") as given:
        if isinstance(given, str):
            raise BadValue(("notify",), """expected a list, as in [sh, -c, 'echo "$LAUNCH_NAME $LAUNCH_STATE"'].""")
        command = structure(tuple[str, ...], given or [], ("notify",))
        if command and not shutil.which(command[0]):
            raise BadValue(("notify",), f"there is no program {command[0]!r}. Install it, or give its path.")
        return command


def forget_notification(run: Run) -> None:
    (run.folder / _OUTCOME_FILE).unlink(missing_ok=True)


def start_watcher(run: Run) -> None:
    with (run.folder / _LOG_FILE).open("ab") as log:
        start_detached([__name__, str(run.home.path), run.id], ".", log)


def has_watcher(run: Run) -> bool:
    return (run.folder / _LOG_FILE).exists()


def notify_of_end(run: Run, command: tuple[str, ...]) -> bool:
    """Returns whether the run has ended. Of its watchers and a waiting `launch run`, the first runs the command."""
    with try_lock(run.folder / _LOG_FILE, wait=True) or nullcontext():
        # It is read afresh, since it may have been resumed after the caller saw it end.
        handle = RunHandle(Run(run.home, run.id), lambda _: None)
        if handle.has_surely_ended and not (run.folder / _OUTCOME_FILE).exists():
            write_text(run.folder / _OUTCOME_FILE, _call(command, handle) or "")
        return handle.has_surely_ended


def _call(command: tuple[str, ...], handle: RunHandle) -> str | None:
    """Returns what went wrong."""
    run, document = handle.run, json.dumps(hide_in(run_document(handle))).encode()
    env = os.environ | {"LAUNCH_RUN": run.id, "LAUNCH_NAME": run.record.name, "LAUNCH_STATE": handle.state.value}
    try:
        result = subprocess.run(command, input=document, env=env, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"took more than {_TIMEOUT_SECONDS} seconds"
    except OSError as error:
        return f"cannot be started ({error.strerror})"
    with (run.folder / _LOG_FILE).open("a", encoding="utf-8") as log:
        log.write(hide((result.stdout + result.stderr).decode(errors="replace")))
    return f"exited with status {result.returncode}" if result.returncode else None


def notification_problem(run: Run) -> str | None:
    with suppress(OSError, ValueError):
        if problem := (run.folder / _OUTCOME_FILE).read_text():
            return f"the site file's `notify` command {problem}. See {run.folder / _LOG_FILE}."
    return None


def _watch(run: Run) -> None:
    command, handle = notification_command(), RunHandle(run, print)
    while command and not (handle.has_surely_ended and notify_of_end(run, command)):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        handle.refresh()


if __name__ == "__main__":
    try:
        _watch(Run.at(*sys.argv[1:]))
    except (LaunchError, OSError) as error:
        sys.exit(f"error: {error}")
