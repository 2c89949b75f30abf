"""Runs a graph on this machine, forking a worker for each task once its inputs and resources are there."""

import gc
import os
import signal
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from ...base.errors import LaunchError
from ...hardware.device import Device
from ...hardware.probes import probe
from ...rules.plan import Plan
from ...software.interpreter import interpreter_finder
from ...spec.schema import Resources, Task
from ...store.code import Code, learn_results
from ...store.notices import failed_on_full_disk, note_cancel, note_full_disk
from ...store.readiness import Readiness
from ...store.records import State, TaskStatus
from ...store.runs import Run
from ...store.runtimes import Runtimes
from ...worker.allocation import Allocation, plan_for
from ...worker.processes import Parent, fork, signal_when_orphaned
from ...worker.worker import Worker
from ..gpus import claim_gpus
from .cancelling import WORKER_SECONDS
from .machine import Machine
from .marks import Role, end_processes, mark_this_process

# How soon a cancel request, or a GPU freed by another run, is noticed.
_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._parent = Parent()
        # What an earlier submission left running could still write to the tasks' folders.
        end_processes(run, grace=0)
        mark_this_process(run, Role.SUPERVISOR)
        # These go through all the tasks. Asked here, they are cached for every worker.
        _ = run.secrets, run.keyed_tasks
        self._is_cancelling = False
        self._machine = Machine.here()
        self._states = {task_id: run.status(task_id).state for task_id in run.tasks}
        pending = [task for task in run.record.tasks if not self._states[task.id].is_done]
        self._devices = probe(os.environ) if any(task.options.resources.gpu.count for task in pending) else ()
        self._running: dict[int, tuple[Task, Machine]] = {}
        self._losses = Counter[str]()
        self._code, self._runtimes = Code.read(run), Runtimes.of_run(run)
        self._plans: dict[object, Plan] = {}
        # Ready tasks are queued by their resources: if the first of a queue does not fit, none of the rest does.
        self._ready: dict[Resources, deque[Task]] = defaultdict(deque)
        self._readiness = Readiness(self._states.__getitem__)
        self._waiting = {task.id for task in pending}
        # By the id of each task that is cancelled by itself, when this was noticed.
        self._cancelled_at: dict[str, float] = {}
        self._followers: dict[str, list[Task]] = defaultdict(list)
        for task in pending:
            for need in task.needs:
                self._followers[need].append(task)
            self._enqueue_if_ready(task)

    def supervise(self) -> None:
        while self._running or any(self._ready.values()):
            if self._parent.stop_signal is not None or self._run.cancel_request.exists():
                self._cancel()
                break
            self._cancel_single_tasks()
            self._start_what_fits()
            self._collect()
        learn_results(self._run)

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
                for lock in chain.from_iterable(gpus.values()):
                    lock.close()
            if not queue:
                del self._ready[resources]

    def _fork_worker(self, task: Task, gpus: Iterable[Device]) -> int:
        allocation = Allocation(devices=tuple(gpus) or self._devices)
        allocation = replace(allocation, plan=self._shared_plan(task, allocation))

        def work() -> None:
            signal_when_orphaned(signal.SIGHUP)
            mark_this_process(self._run, Role.TASK)
            Worker(self._run, task.id, allocation, self._code).work()

        return fork(work)

    def _shared_plan(self, task: Task, allocation: Allocation) -> Plan | None:
        """One for all tasks with the same options, Python, cards and needs, since a step may install packages.

        On an error the worker plans, and records it.
        """
        with suppress(LaunchError, OSError):
            find, runtime = interpreter_finder(os.environ | task.options.env), self._runtimes.of(task)
            interpreter = "lane" if task.lane else runtime.kind_of(task.command, find)
            if (kind := (repr(task.options), interpreter, allocation.devices, task.needs)) not in self._plans:
                self._plans[kind] = plan_for(self._run, task, allocation)
            return self._plans[kind]
        return None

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
            self._settle(task, was_killed=exit_status != 0)

    def _settle(self, task: Task, *, was_killed: bool) -> None:
        """After a task's worker has ended: retries the task if it was lost, and releases or skips its followers."""
        status = self._run.status(task.id)
        self._states[task.id] = status.state
        if status.state.is_done:
            for follower in self._followers[task.id]:
                self._enqueue_if_ready(follower)
            return
        is_all_cancelled = self._is_cancelling or self._run.cancel_request.exists()
        if status.state.is_active and (is_all_cancelled or task.id in self._cancelled_at):
            self._record(task.id, status := replace(status, state=State.CANCELLED, finished=time.time()))
        elif status.state.is_active and not was_killed and (failed := failed_on_full_disk(self._run, status)):
            self._record(task.id, failed)
        elif status.state.is_active:
            self._losses[task.id] += 1
            if self._losses[task.id] <= task.options.retry.lost:
                self._record(task.id, replace(status, state=State.PENDING))
                self._ready[task.options.resources].append(task)
                return
            detail = f"its worker ended without a result (see {self._run.folder / 'supervisor.log'})"
            self._record(task.id, status.lost(detail))
        if status.state != State.CANCELLED or not is_all_cancelled:
            self._skip_followers(task)

    def _skip_followers(self, failed: Task) -> None:
        """A follower that only gathers the task goes on without it."""
        followers = list(self._followers[failed.id])
        while followers:
            task = followers.pop()
            if task.id in self._waiting and (skipped := self._readiness.skipped(task, self._run.status(task.id))):
                self._waiting.remove(task.id)
                self._record(task.id, skipped)
                followers += self._followers[task.id]
            else:
                self._enqueue_if_ready(task)

    def _cancel_single_tasks(self) -> None:
        new = (self._run.cancelled_tasks() & self._run.tasks.keys()) - self._cancelled_at.keys()
        self._cancelled_at |= dict.fromkeys(new, time.monotonic())
        for pid, (task, _) in self._running.items():
            if task.id in self._cancelled_at and pid not in self._parent.exited:
                if task.id in new:
                    os.kill(pid, signal.SIGINT)
                self._hurry(pid, self._cancelled_at[task.id])
        started = {task.id for task, _ in self._running.values()}
        unstarted = [self._run.tasks[task_id] for task_id in new - started if self._states[task_id].is_active]
        for resources in {task.options.resources for task in unstarted} & self._ready.keys():
            self._ready[resources] = deque(task for task in self._ready[resources] if task.id not in new)
        for task in unstarted:
            self._waiting.discard(task.id)
            self._record(task.id, replace(self._run.status(task.id), state=State.CANCELLED))
        for task in unstarted:
            self._skip_followers(task)

    def _hurry(self, pid: int, cancelled_at: float) -> None:
        """Wakes a cancelled worker in case it is stopped, and kills it once its time is up."""
        deadline = cancelled_at + self._running[pid][0].options.resources.grace.seconds + WORKER_SECONDS
        os.kill(pid, signal.SIGKILL if time.monotonic() > deadline else signal.SIGCONT)

    def _cancel(self) -> None:
        self._is_cancelling, started = True, time.monotonic()
        note_cancel(self._run)
        # A worker's id stays its own until it is collected. SIGINT is a cancel even if none could be noted.
        for pid in self._running.keys() - self._parent.exited.keys():
            os.kill(pid, signal.SIGINT)
        while self._running:
            for pid in self._running.keys() - self._parent.exited.keys():
                self._hurry(pid, started)
            self._collect()
        for task_id in (*self._waiting, *(task.id for queue in self._ready.values() for task in queue)):
            self._record(task_id, replace(self._run.status(task_id), state=State.CANCELLED))

    def _record(self, task_id: str, status: TaskStatus) -> None:
        self._states[task_id] = status.state
        try:
            self._run.set_status(task_id, status)
        except OSError as error:
            # The other tasks go on. Whoever reads the run works this status out from the notice.
            note_full_disk(self._run, error)


def _supervise(run: Run) -> None:
    try:
        Supervisor(run).supervise()
    except OSError as error:
        note_full_disk(run, error)


def become_supervisor(run: Run, log: int, lock: int) -> None:
    """For a forked process. Of the submitter it keeps only the memory and the file descriptor of the run's lock."""
    os.setsid()
    os.chdir(run.directory)
    for source, number in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, number)
    # If the objects that own the closed descriptors were collected, they would close files opened later.
    gc.freeze()
    os.closerange(3, lock)
    os.closerange(lock + 1, os.sysconf("SC_OPEN_MAX"))
    _supervise(run)


if __name__ == "__main__":
    _supervise(Run.at(sys.argv[1], sys.argv[2]))
