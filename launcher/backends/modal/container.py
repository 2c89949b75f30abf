"""The two functions that run on Modal. They return a failure as a value, so that Modal never pays for it again."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.errors import LaunchError
from ...base.files import read_json, write_text
from ...lane import NOTICE_VARIABLE, SCRATCH_VARIABLE
from ...store.records import Cause, State
from ...store.runs import Run
from ...worker.allocation import Allocation
from ...worker.attempt import TIME_WARNING
from ...worker.causes import Failure
from ...worker.retries import count_failure
from ...worker.worker import Worker
from .records import SUBMISSION_ID, SUMMARY, Summary, presence_file
from .request import NOTICE_SECONDS

# The worker's process runs this module too, and is spared the 300 ms that Modal's client takes to import.
if TYPE_CHECKING:
    import modal

    from .remote import Function

_PACKAGES = str(Path(__file__).parents[3])
_COMMIT_SECONDS = 1800
# How long a container waits for the coordinator to record its call.
_TICKET_SECONDS = 120


def work(
    volume: "modal.Volume", home: str, run_id: str, task_id: str, stop_after: float, ticket: str = ""
) -> str | None:
    """Returns what went wrong, unless the worker has recorded a status.

    While the worker runs there are only background commits: an explicit one also reloads, which open files forbid.
    The first release's coordinator gives no ticket.
    """
    from .remote import ModalError, persistently

    deadline, run = time.monotonic() + stop_after, Run.at(home, run_id)
    presence = presence_file(run, task_id)
    try:
        if ticket and not _holds_ticket(volume, run, task_id, ticket):
            return "the coordinator did not record its call"
        if presence.exists() and presence.read_text() == ticket:
            _count_preemption(run, task_id)
        try:
            presence.parent.mkdir(exist_ok=True)
            write_text(presence, ticket)
            persistently("committing the volume", volume.commit)
            status = _supervise_worker(run, task_id, deadline)
        finally:
            presence.unlink(missing_ok=True)
            persistently("committing the volume", volume.commit, _COMMIT_SECONDS)
    except ModalError as error:
        return str(error)
    return f"its worker ended with status {status}" if status else None


def _holds_ticket(volume: "modal.Volume", run: Run, task_id: str, ticket: str) -> bool:
    """A coordinator that dies, or gets no answer, while it starts a call will start another. Only one may work."""
    from .remote import persistently

    give_up = time.monotonic() + _TICKET_SECONDS
    while time.monotonic() < give_up:
        persistently("reloading the volume", volume.reload)
        summary = read_json(Summary, run.folder / SUMMARY)
        if task_id in summary.tickets or not summary.statuses[task_id].state.is_active:
            return summary.tickets.get(task_id) == ticket
        time.sleep(0.5)
    return False


def _count_preemption(run: Run, task_id: str) -> None:
    """Modal has started this call again, having killed its last container before the worker there could stop."""
    if (status := run.status(task_id)).state == State.RUNNING:
        failure = Failure(Cause.PREEMPTED, f"Modal killed its container, {NOTICE_SECONDS} seconds after a preemption")
        status, may_retry = count_failure(status, failure, run.tasks[task_id].options.retry)
        failed = replace(status, state=State.FAILED, cause=failure.cause, detail=failure.detail, finished=time.time())
        run.set_status(task_id, replace(status, state=State.PENDING) if may_retry else failed)


def _supervise_worker(run: Run, task_id: str, deadline: float) -> int:
    """The worker is a process of its own, since Modal uses this one's signals. Returns its exit status."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [_PACKAGES, os.environ.get("PYTHONPATH")])),
        NOTICE_VARIABLE: str(NOTICE_SECONDS),
        SCRATCH_VARIABLE: tempfile.gettempdir(),
    }
    command = [sys.executable, "-P", "-m", __name__, str(run.home.path), run.id, task_id, str(deadline)]
    worker = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
    try:
        return worker.wait()
    except BaseException as interruption:
        if isinstance(interruption, KeyboardInterrupt):
            # A preemption, after which Modal runs the input again.
            worker.send_signal(signal.SIGTERM)
        else:
            # Modal raises the same exception for a cancel and for the call's timeout, so the clock tells them apart.
            worker.send_signal(signal.SIGINT if time.monotonic() < deadline else TIME_WARNING)
        while worker.returncode is None:
            with suppress(KeyboardInterrupt):
                worker.wait()
        raise


def coordinate(
    volume: "modal.Volume", home: str, run_id: str, functions: Sequence["Function"], itself: "Function"
) -> dict[str, str]:
    """Starts each task when its inputs are there. Returns an `error`, the call that is its `successor`, or neither."""
    from .coordinator import Coordinator, confirmed_submission
    from .remote import ModalError, within

    try:
        run = Run.at(home, run_id)
        coordinator = Coordinator(volume, run, confirmed_submission(volume, run, os.environ[SUBMISSION_ID]), functions)
        while not coordinator.coordinate():
            # If this fails, there is time left to go on and to try again.
            with suppress(ModalError):
                successor = within("handing over", lambda: itself.spawn(volume, home, run_id, functions, itself))
                return {"successor": successor.object_id}
        return {}
    except LaunchError as error:
        return {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def _be_worker(home: str, run_id: str, task_id: str, deadline: str) -> None:
    run = Run.at(home, run_id)
    run.enter()
    Worker(run, task_id, Allocation(is_remote=True, deadline=float(deadline), has_locks=False)).work()


if __name__ == "__main__":
    _be_worker(*sys.argv[1:])
