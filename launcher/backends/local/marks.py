"""Finding the processes of a run on this machine, also when its supervisor and workers are dead.

Each carries a number in its soft limit on file locks (`ulimit -x`), which Linux has not enforced since 2.4. Unlike a
variable, a session or an open file, a limit stays with a process that daemonizes or clears its environment. And unlike
a stored process id, it cannot come to mean another process, here or on another host that shares the state folder.
"""

import hashlib
import os
import resource
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from typing import TYPE_CHECKING

from ...store.runs import Run

if TYPE_CHECKING:
    import psutil

_RLIMIT_LOCKS = 10
# A process stuck in the kernel cannot be killed, and must not be waited for for ever.
_KILL_SECONDS = 10


class Role(IntEnum):
    SUPERVISOR = 0
    # A worker, and all that it starts.
    TASK = 1


def _mark(run: Run, role: Role) -> int:
    # A state folder that is moved keeps its marks, and a copy of it gets others.
    folder = run.folder.stat()
    digest = hashlib.sha256(f"{run.id} {folder.st_dev} {folder.st_ino}".encode()).digest()
    return 2 * int.from_bytes(digest[:7]) + role


def mark_this_process(run: Run, role: Role) -> None:
    try:
        resource.setrlimit(_RLIMIT_LOCKS, (_mark(run, role), resource.getrlimit(_RLIMIT_LOCKS)[1]))
    except ValueError:
        print("warning: `ulimit -Hx` is not unlimited, so `launch cancel` cannot find strays.", file=sys.stderr)


def _mark_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:
        return None


def processes_of(run: Run, roles: Iterable[Role] = Role) -> list["psutil.Process"]:
    """The live ones, other than this process."""
    marks, found = {_mark(run, role) for role in roles}, []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        if _mark_of(pid) in marks and pid != os.getpid():
            import psutil  # It takes 10 ms to import, and usually there is no such process.

            with suppress(psutil.Error):
                # From here on psutil notices if the id is reused, so the mark is read once more.
                process = psutil.Process(pid)
                if _mark_of(pid) in marks and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                    found.append(process)
    return found


def send(processes: Iterable["psutil.Process"], *numbers: signal.Signals) -> None:
    for process in processes:
        import psutil

        with suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)


def end_processes(run: Run, grace: float) -> list[int]:
    """Sends SIGTERM, and SIGKILL after `grace` seconds. Returns the ids of the processes that survive that."""
    deadline = time.monotonic() + grace
    send(left := processes_of(run), signal.SIGTERM, signal.SIGCONT)
    while left and time.monotonic() < deadline + _KILL_SECONDS:
        time.sleep(0.05)
        left = processes_of(run)
        if time.monotonic() >= deadline:
            send(left, signal.SIGKILL)
    return [process.pid for process in left]
