"""Runs a graph on this machine, forking a worker for each task once its inputs and resources are there."""

import gc
import os
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from ...base.errors import LaunchError
from ...hardware.device import Device
from ...hardware.probes import probe
from ...hardware.target import choose_target
from ...rules.here import task_software
from ...spec.schema import Resources, Task
from ...store.home import Home
from ...store.records import Cause, State
from ...store.runs import Run
from ...worker.allocation import Allocation
from ...worker.processes import STOP_SIGNALS, Parent, signal_when_orphaned
from ...worker.worker import Worker
from .machine import Machine, claim_gpus

# How soon a cancel request, or a GPU freed by another run, is noticed.
_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._machine = Machine.here()
        pending = [task for task in run.record.tasks if not run.status(task.id).state.is_done]
        self._devices = probe(os.environ) if any(task.options.resources.gpu.count for task in pending) else ()
        self._parent = Parent()
        self._running: dict[int, tuple[Task, Machine]] = {}
        self._losses = Counter[str]()
        # Queued by what they ask for: if the first of a queue does not fit, none of the rest does.
        self._ready: dict[Resources, deque[Task]] = defaultdict(deque)
        self._waiting_for: dict[str, set[str]] = {task.id: set() for task in pending}
        self._followers: dict[str, list[Task]] = defaultdict(list)
        for task in pending:
            for need in self._waiting_for.keys() & task.needs:
                self._waiting_for[task.id].add(need)
                self._followers[need].append(task)
        for task in pending:
            self._enqueue_if_ready(task)

    def supervise(self) -> None:
        while self._running or any(self._ready.values()):
            if self._parent.stop_signal is not None or self._run.cancel_request.exists():
                self._cancel()
                return
            self._start_what_fits()
            self._collect()

    def _enqueue_if_ready(self, task: Task) -> None:
        if self._waiting_for.get(task.id) == set():
            del self._waiting_for[task.id]
            self._ready[task.options.resources].append(task)

    def _start_what_fits(self) -> None:
        for resources, queue in list(self._ready.items()):
            # Where the cards have gone since the run was submitted, the worker is started so that it can say so.
            on_gpu = 0 < resources.gpu.count <= len(resources.gpu.matching(self._devices))
            share = self._machine.share(resources, cpu_fallback=resources.gpu.count > 0 and not on_gpu)
            while queue and self._machine.fits([share, *(taken for _, taken in self._running.values())]):
                gpus = claim_gpus(resources.gpu, self._devices) if on_gpu else {}
                if gpus is None:
                    break
                task = queue.popleft()
                self._running[self._fork_worker(task, gpus)] = task, share
                # The worker's copies keep the cards locked, and free them however it ends.
                for lock in gpus.values():
                    lock.close()
            if not queue:
                del self._ready[resources]

    def _fork_worker(self, task: Task, gpus: Iterable[Device]) -> int:
        # Asked here, an interpreter is started once for all its workers. An error is the worker's to record.
        with suppress(LaunchError):
            resources = task.options.resources
            task_software(task, choose_target(resources.gpu, self._devices, cpu_fallback=True), os.environ)
        # Blocked until the worker has handlers of its own, so that no stop request falls between the two.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        pid = os.fork()
        if pid == 0:
            self._be_worker(task, gpus)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return pid

    def _be_worker(self, task: Task, gpus: Iterable[Device]) -> NoReturn:
        try:
            signal_when_orphaned(signal.SIGHUP)
            Worker(self._run, task.id, Allocation(devices=tuple(gpus) or self._devices)).work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _collect(self) -> None:
        if not self._parent.exited:
            self._parent.wait(_POLL_SECONDS)
        while self._parent.exited:
            pid, exit_status = self._parent.exited.popitem()
            if pid not in self._running:
                continue
            task, _ = self._running.pop(pid)
            if exit_status != 0:
                # A worker that was killed has left its child's processes to us.
                self._parent.end_descendants(0, spare=frozenset(self._running))
            self._settle(task)

    def _settle(self, task: Task) -> None:
        state = self._run.status(task.id).state
        if state.is_done:
            for follower in self._followers[task.id]:
                self._waiting_for.get(follower.id, set()).discard(task.id)
                self._enqueue_if_ready(follower)
            return
        if state.is_active:
            self._losses[task.id] += 1
            if self._losses[task.id] <= task.options.retry.lost:
                self._mark(task.id, state=State.PENDING)
                self._ready[task.options.resources].append(task)
                return
            detail = f"its worker ended without a result (see {self._run.folder / 'supervisor.log'})"
            self._mark(task.id, state=State.FAILED, cause=Cause.LOST, detail=detail, finished=time.time())
        if state != State.CANCELLED:
            self._skip_followers(task)

    def _skip_followers(self, failed: Task) -> None:
        doomed = list(self._followers[failed.id])
        while doomed:
            task = doomed.pop()
            if self._waiting_for.pop(task.id, None) is not None:
                self._mark(task.id, state=State.SKIPPED, detail=f"it needs {failed.id}")
                doomed += self._followers[task.id]

    def _cancel(self) -> None:
        self._run.cancel_request.touch()
        for pid in self._running.keys() - self._parent.exited.keys():
            os.kill(pid, signal.SIGTERM)
        while self._running:
            self._collect()
        for task_id in (*self._waiting_for, *(task.id for queue in self._ready.values() for task in queue)):
            self._mark(task_id, state=State.CANCELLED)

    def _mark(self, task_id: str, **changes: Any) -> None:
        self._run.set_status(task_id, replace(self._run.status(task_id), **changes))


def fork_supervisor(run: Run, log: int, lock: int) -> None:
    """It keeps nothing of this process's but its memory and the run's lock."""
    # Blocked until the supervisor has handlers of its own.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if os.fork():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return
    try:
        os.setsid()
        os.chdir(run.record.directory)
        for source, number in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, number)
        # Objects that still own the closed files must never be collected, or they would close others.
        gc.freeze()
        os.closerange(3, lock)
        os.closerange(lock + 1, os.sysconf("SC_OPEN_MAX"))
        Supervisor(run).supervise()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    Supervisor(Run(Home(Path(sys.argv[1])), sys.argv[2])).supervise()
