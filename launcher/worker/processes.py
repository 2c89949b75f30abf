"""Waiting for signals and children, and ending a whole process tree. Linux only."""

import ctypes
import os
import select
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)
# A process stuck in the kernel cannot be killed, and must not hold its supervisor for ever.
_KILL_SECONDS = 30


def fork(body: Callable[[], object]) -> int:
    """Runs `body` in a forked process, which ends with it, and returns that process's id.

    Stop signals are blocked there until it makes a `Parent`, so that none arrives before it has handlers of its own.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return pid
    try:
        body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def signal_when_orphaned(number: signal.Signals) -> None:
    """Has the kernel send this signal when the parent of this process dies."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def end_strays(output: Path) -> None:
    """Kills the processes of an earlier attempt that outlived their worker, and so could still write to `output`."""
    import psutil  # It takes 10 ms to import, and only a retried task needs it here.

    strays = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == os.getuid() and process.environ().get("LAUNCH_OUTPUT") == str(output):
                process.kill()
                strays.append(process)
    deadline = time.monotonic() + _KILL_SECONDS
    for process in strays:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


class Parent:
    """Makes this process the reaper of all its descendants, so that none escapes by daemonizing."""

    def __init__(self, *other_stop_signals: signal.Signals) -> None:
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.stop_signal: int | None = None
        # By pid, the exit status of each child that has ended: negative for a signal.
        self.exited: dict[int, int] = {}
        # The largest resident size that any process has reached, of those that have ended.
        self.peak_kib = 0
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (*STOP_SIGNALS, *other_stop_signals):
            signal.signal(number, self._note_stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _note_stop(self, number: int, frame: object) -> None:
        self.stop_signal = number

    def wait(self, seconds: float | None) -> None:
        """Returns at any signal or child's exit, or after `seconds`."""
        if select.select([self._wakeups], [], [], seconds)[0]:
            os.read(self._wakeups, 4096)
        self._reap()

    def _reap(self) -> bool:
        """Collects the children that have ended, and returns whether any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self.peak_kib = max(self.peak_kib, usage.ru_maxrss)
            self.exited[pid] = os.waitstatus_to_exitcode(status)

    def end_descendants(
        self, grace: float, spare: frozenset[int] = frozenset(), helpers: frozenset[str] = frozenset()
    ) -> None:
        """Sends SIGTERM, and SIGKILL after `grace` seconds, to all but the children in `spare` and their trees.

        The programs named in `helpers` get no SIGTERM. They serve the others, and end by themselves after them.
        """
        deadline = time.monotonic() + grace
        if not self._signal_descendants(signal.SIGTERM, spare, helpers):
            return
        # A stopped process does not act on SIGTERM until it is continued.
        self._signal_descendants(signal.SIGCONT, spare)
        while time.monotonic() < deadline + _KILL_SECONDS:
            self.wait(0.05)
            if not self._signal_descendants(signal.SIGKILL if time.monotonic() >= deadline else 0, spare):
                return

    def _signal_descendants(self, number: int, spare: frozenset[int], helpers: frozenset[str] = frozenset()) -> bool:
        if not self._reap():
            return False
        import psutil  # Most children leave nothing behind, and never pay for this import.

        children = [child for child in psutil.Process().children() if child.pid not in spare]
        for child in children:
            with suppress(psutil.NoSuchProcess):
                for process in (child, *child.children(recursive=True)):
                    with suppress(psutil.Error):
                        if not helpers or process.name() not in helpers:
                            process.send_signal(number)
        return bool(children)
