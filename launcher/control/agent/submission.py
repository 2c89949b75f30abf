"""One submission of a run on this machine, from its first file until its tasks have started."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from ...backends.claims import is_locked, still_running
from ...backends.ssh.messages import SUBMISSION_FILE
from ...base.errors import LaunchError, Refusal
from ...base.files import try_lock, write_text
from ...store.notices import clear_notices
from ...store.runs import Run

_LOCK_FILE = "starting.lock"
# A line of JSON for each note of the starter, and then one with its outcome.
_LOG_FILE = "starting.log"
_LOCK_TRIES = 50
_SECONDS_BETWEEN_LOOKS = 0.02


def is_starting(run: Run) -> bool:
    return is_locked(run.folder / _LOCK_FILE)


def start_failure(run: Run) -> str | None:
    """Why the latest submission did not start its tasks, if it did not."""
    outcome = _outcome(run)
    return None if "started" in outcome else str(outcome["error"])


def run_python(run: Run) -> str:
    """The Python that the run's tasks were last started with."""
    return str(_outcome(run).get("python", sys.executable))


def environment_for(run: Run, secrets: Mapping[str, str]) -> dict[str, str]:
    """That of a process that works for the run: it has the run's own copy of the launcher and the lanes."""
    environment = {**os.environ, **secrets}
    del environment["LAUNCH_HOME"]
    search_path = filter(None, [str(run.folder / "packages"), environment.get("PYTHONPATH")])
    return environment | {"PYTHONPATH": os.pathsep.join(search_path)}


def _messages(run: Run) -> tuple[list[dict[str, object]], str]:
    """The whole messages in the starter's log, and the last line of anything else that it printed."""
    messages, other = [], ""
    with suppress(FileNotFoundError):
        for line in (run.folder / _LOG_FILE).read_text(errors="replace").split("\n")[:-1]:
            if line.startswith('{"launch": '):
                messages.append(json.loads(line)["launch"])
            else:
                other = line.strip() or other
    return messages, other


def _outcome(run: Run) -> dict[str, object]:
    messages, other = _messages(run)
    unfinished: dict[str, object] = {
        "error": f"launch ended while it was starting the run{f' ({other})' if other else ''}"
    }
    return next((message for message in messages if "note" not in message), unfinished)


class Submission(ExitStack):
    """While it is open, whoever asks is told that the run is active, and `gc` waits."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.enter_context(run.home.locked())
        run.folder.mkdir(exist_ok=True)
        run.make_tasks_folder()
        # `is_starting` holds the lock for an instant, so one refusal proves nothing.
        for _ in range(_LOCK_TRIES):
            if lock := try_lock(run.folder / _LOCK_FILE):
                self._lock = self.enter_context(lock)
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self.close()
        raise still_running(run)

    def start(
        self, submission: str, packages: Sequence[str], secrets: Mapping[str, str], notify: Callable[[str], None]
    ) -> list[str]:
        """Returns the ids of the tasks that are to run. The starter has the lock too, and outlives a dropped link."""
        run, shown = self.run, 0
        clear_notices(run)
        with (run.folder / _LOG_FILE).open("wb") as log:
            write_text(run.folder / SUBMISSION_FILE, submission)
            starter = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.starter", str(run.home.path), run.id, *packages],
                env=environment_for(run, secrets),
                cwd=run.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[self._lock.fileno()],
                start_new_session=True,
            )
        has_ended = False
        while not has_ended:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            has_ended = starter.poll() is not None
            notes = [str(message["note"]) for message in _messages(run)[0] if "note" in message]
            for note in notes[shown:]:
                notify(note)
            shown = len(notes)
        if isinstance(started := (outcome := _outcome(run)).get("started"), list):
            return started
        raise (Refusal if outcome.get("is_refusal") else LaunchError)(outcome["error"])
