"""Runs a graph on this machine, forking a worker for each task once its inputs and resources are there."""

import gc
import os
import signal
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ...base.errors import LaunchError
from ...hardware.device import Device
from ...hardware.probes import probe
from ...hardware.target import choose_target
from ...rules.here import task_software
from ...spec.schema import Resources, Task
from ...store.readiness import Readiness
from ...store.records import State, TaskStatus
from ...store.runs import Run
from ...worker.allocation import Allocation
from ...worker.processes import Parent, fork, signal_when_orphaned
from ...worker.worker import Worker
from .machine import Machine, claim_gpus

# How soon a cancel request, or a GPU freed by another run, is noticed.
_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._machine = Machine.here()
        self._states = {task_id: run.status(task_id).state for task_id in run.tasks}
        pending = [task for task in run.record.tasks if not self._states[task.id].is_done]
        self._devices = probe(os.environ) if any(task.options.resources.gpu.count for task in pending) else ()
        self._parent = Parent()
        self._running: dict[int, tuple[Task, Machine]] = {}
        self._losses = Counter[str]()
        # Ready tasks are queued by their resources: if the first of a queue does not fit, none of the rest does.
        self._ready: dict[Resources, deque[Task]] = defaultdict(deque)
        self._readiness = Readiness(self._states.__getitem__)
        self._waiting = {task.id for task in pending}
        self._followers: dict[str, list[Task]] = defaultdict(list)
        for task in pending:
            for need in task.needs:
                self._followers[need].append(task)
            self._enqueue_if_ready(task)

    def supervise(self) -> None:
        while self._running or any(self._ready.values()):
            if self._parent.stop_signal is not None or self._run.cancel_request.exists():
                self._cancel()
                return
            self._start_what_fits()
            self._collect()

    def _enqueue_if_ready(self, task: Task) -> None:
        if task.id in self._waiting and self._readiness.is_ready(task):
            self._waiting.remove(task.id)
            self._ready[task.options.resources].append(task)

    def _start_what_fits(self) -> None:
        for resources, queue in list(self._ready.items()):
            # If the cards have disappeared since submission, the worker is started without them and reports that.
            on_gpu = 0 < resources.gpu.count <= len(resources.gpu.matching(self._devices))
            share = self._machine.share(resources, cpu_fallback=resources.gpu.count > 0 and not on_gpu)
            while queue and self._machine.fits([share, *(taken for _, taken in self._running.values())]):
                gpus = claim_gpus(resources.gpu, self._devices) if on_gpu else {}
                if gpus is None:
                    break
                task = queue.popleft()
                self._running[self._fork_worker(task, gpus)] = task, share
                # The worker has inherited the locks, so the cards stay locked until it ends, however it does.
                for lock in gpus.values():
                    lock.close()
            if not queue:
                del self._ready[resources]

    def _fork_worker(self, task: Task, gpus: Iterable[Device]) -> int:
        # Inspecting the task's Python here caches the answer for all workers. On an error the worker will record it.
        with suppress(LaunchError):
            resources = task.options.resources
            task_software(task, choose_target(resources.gpu, self._devices, cpu_fallback=True), os.environ)
        allocation = Allocation(devices=tuple(gpus) or self._devices)

        def work() -> None:
            signal_when_orphaned(signal.SIGHUP)
            Worker(self._run, task.id, allocation).work()

        return fork(work)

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
        """After a task's worker has ended: retries the task if it was lost, and releases or skips its followers."""
        status = self._run.status(task.id)
        self._states[task.id] = status.state
        if status.state.is_done:
            for follower in self._followers[task.id]:
                self._enqueue_if_ready(follower)
            return
        if status.state.is_active:
            self._losses[task.id] += 1
            if self._losses[task.id] <= task.options.retry.lost:
                self._record(task.id, replace(status, state=State.PENDING))
                self._ready[task.options.resources].append(task)
                return
            detail = f"its worker ended without a result (see {self._run.folder / 'supervisor.log'})"
            self._record(task.id, status.lost(detail))
        if status.state != State.CANCELLED:
            self._skip_followers(task)

    def _skip_followers(self, failed: Task) -> None:
        followers = list(self._followers[failed.id])
        while followers:
            task = followers.pop()
            if task.id in self._waiting and (skipped := self._readiness.skipped(task, self._run.status(task.id))):
                self._waiting.remove(task.id)
                self._record(task.id, skipped)
                followers += self._followers[task.id]

    def _cancel(self) -> None:
        self._run.cancel_request.touch()
        for pid in self._running.keys() - self._parent.exited.keys():
            os.kill(pid, signal.SIGTERM)
        while self._running:
            self._collect()
        for task_id in (*self._waiting, *(task.id for queue in self._ready.values() for task in queue)):
            self._record(task_id, replace(self._run.status(task_id), state=State.CANCELLED))

    def _record(self, task_id: str, status: TaskStatus) -> None:
        self._states[task_id] = status.state
        self._run.set_status(task_id, status)


def become_supervisor(run: Run, log: int, lock: int) -> None:
    """For a forked process. Of the submitter it keeps only the memory and the file descriptor of the run's lock."""
    os.setsid()
    os.chdir(run.record.directory)
    for source, number in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, number)
    # If the objects that own the closed descriptors were collected, they would close files opened later.
    gc.freeze()
    os.closerange(3, lock)
    os.closerange(lock + 1, os.sysconf("SC_OPEN_MAX"))
    Supervisor(run).supervise()


if __name__ == "__main__":
    Supervisor(Run.at(sys.argv[1], sys.argv[2])).supervise()
