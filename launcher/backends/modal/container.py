"""The two functions that run on Modal. They return a failure as a value, so that Modal never pays for it again."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...store.runs import Run
from ...worker.allocation import Allocation
from ...worker.worker import Worker

# The worker's process runs this module too, and is spared the 300 ms that Modal's client takes to import.
if TYPE_CHECKING:
    import modal

    from .remote import Function

_PACKAGES = str(Path(__file__).parents[3])
_COMMIT_SECONDS = 1800


def work(volume: "modal.Volume", home: str, run_id: str, task_id: str, stop_after: float) -> str | None:
    """Returns what went wrong, unless the worker has recorded a status.

    The worker is a process of its own, since Modal uses this one's signals. The volume commits in the background while
    it runs: an explicit commit also reloads, which open files forbid.
    """
    from .remote import ModalError, within

    search_path = os.pathsep.join(filter(None, [_PACKAGES, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", __name__, home, run_id, task_id, str(stop_after)]
    try:
        within("reloading the volume", volume.reload)
        worker = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": search_path}, start_new_session=True)
        try:
            worker.wait()
        except BaseException as interruption:
            # Preemption is a KeyboardInterrupt, after which Modal runs the input again. Anything else is a cancel.
            worker.send_signal(signal.SIGTERM if isinstance(interruption, KeyboardInterrupt) else signal.SIGINT)
            worker.wait()
            raise
        finally:
            within("committing the volume", volume.commit, _COMMIT_SECONDS)
    except ModalError as error:
        return str(error)
    return f"its worker ended with status {worker.returncode}" if worker.returncode else None


def coordinate(
    volume: "modal.Volume", home: str, run_id: str, functions: Sequence["Function"], itself: "Function"
) -> dict[str, str]:
    """Starts each task when its inputs are there. Returns an `error`, the call that is its `successor`, or neither."""
    from .coordinator import Coordinator
    from .remote import within

    try:
        if Coordinator(volume, Run.at(home, run_id), functions).coordinate():
            return {}
        successor = within("handing over", lambda: itself.spawn(volume, home, run_id, functions, itself))
        return {"successor": successor.object_id}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def _be_worker(home: str, run_id: str, task_id: str, stop_after: str) -> None:
    deadline, run = time.monotonic() + float(stop_after), Run.at(home, run_id)
    run.enter()
    Worker(run, task_id, Allocation(is_remote=True, deadline=deadline, has_locks=False)).work()


if __name__ == "__main__":
    _be_worker(*sys.argv[1:])
