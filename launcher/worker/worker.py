"""Carries one task to its end on the machine that it was given. The same code serves every backend."""

import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from ..errors import LaunchError
from ..hardware.device import Device
from ..hardware.probes import probe
from ..hardware.target import choose_target
from ..lane import link_or_copy
from ..rules.here import plan_here, raise_refusals, task_software
from ..rules.plan import Plan
from ..spec.schema import Task
from ..store import cache
from ..store.digests import Digests
from ..store.files import try_lock
from ..store.records import Cause, State, TaskStatus
from ..store.runs import Run
from .causes import Failure, explain_exit, kernel_oom_kills
from .invocation import Invocation, build_invocation
from .processes import Parent, signal_when_orphaned


class Worker:
    """SIGTERM means that the run is cancelled or the task preempted, and SIGHUP that whoever supervised it is gone."""

    def __init__(self, run: Run, task: Task, devices: Sequence[Device] | None = None) -> None:
        """`devices` are the cards that it has been given, where its backend has already probed them."""
        self._parent = Parent()
        self._devices = devices
        self._run = run
        self._task = task
        self._status = TaskStatus(attempts=run.status(task.id).attempts, started=time.time())
        self._earlier = {task_id: run.status(task_id) for task_id in (*task.inputs.values(), *task.merges)}
        self._outputs = {task_id: run.home.path / str(status.output) for task_id, status in self._earlier.items()}

    def work(self) -> None:
        try:
            self._update(state=State.RUNNING)
            failure = self._produce(self._plan())
        except (LaunchError, OSError) as error:
            failure = Failure(Cause.FAILED, str(error))
        if failure is None:
            self._update(finished=time.time())
        elif self._run.cancel_request.exists() and failure.cause == Cause.PREEMPTED:
            self._update(state=State.CANCELLED, finished=time.time())
        else:
            self._update(state=State.FAILED, finished=time.time(), **vars(failure))

    def _update(self, **changes: Any) -> None:
        self._status = replace(self._status, **changes)
        self._run.set_status(self._task.id, self._status)

    def _plan(self) -> Plan:
        resources = self._task.options.resources
        devices = probe(os.environ) if self._devices is None and resources.gpu.count else self._devices or ()
        target = choose_target(resources.gpu, devices, cpu_fallback=resources.cpu_fallback)
        plan = plan_here(self._task.options, target, task_software(self._task, target, os.environ), os.environ)
        self._status = replace(self._status, plan=plan)
        raise_refusals(plan, "the task")
        return plan

    def _key(self, plan: Plan) -> str:
        digests = Digests(self._run.home)
        upstream = {
            task_id: status.key or digests.of(self._outputs[task_id]) for task_id, status in self._earlier.items()
        }
        return cache.cache_key(self._task, plan, upstream, self._run.record.directory, digests)

    def _produce(self, plan: Plan) -> Failure | None:
        home, own_folder = self._run.home, self._run.task_folder(self._task.id)
        key = self._key(plan) if self._task.cache else None
        lock = self._wait_for(home.cache / f"{key}.lock") if key else nullcontext()
        if lock is None:
            return self._stopped()
        with lock:
            if key and (hit := cache.lookup(home, key, self._status)):
                self._status = hit
                return None
            final = home.cache / key if key else own_folder / "output"
            # A lane's unfinished work is found by its key, so that a new run also continues from its checkpoint.
            partial = home.cache / f"{key}.partial" if key and self._task.lane else own_folder / "partial"
            if not final.exists():
                partial.mkdir(exist_ok=True)
                if failure := self._attempt_with_retries(plan, partial):
                    return failure
                partial.rename(final)
        self._status = cache.with_output(replace(self._status, state=State.SUCCEEDED, key=key), home, final)
        return None

    def _wait_for(self, path: Path) -> IO[bytes] | None:
        """Another run may be making the same output."""
        while (lock := try_lock(path)) is None and self._parent.stop_signal is None:
            self._parent.wait(0.2)
        return lock

    def _stopped(self) -> Failure:
        if self._parent.stop_signal == signal.SIGHUP:
            return Failure(Cause.LOST, "its supervisor ended")
        return Failure(Cause.PREEMPTED, "its worker was told to stop")

    def _attempt_with_retries(self, plan: Plan, folder: Path) -> Failure | None:
        failures = Counter[Cause]()
        while failure := self._attempt(plan, folder):
            failures[failure.cause] += 1
            allowed = getattr(self._task.options.retry, failure.cause)
            if failures[failure.cause] > allowed or failure.cause == Cause.LOST or self._run.cancel_request.exists():
                return failure
            if self._parent.stop_signal != signal.SIGHUP:
                self._parent.stop_signal = None
        return None

    def _attempt(self, plan: Plan, folder: Path) -> Failure | None:
        if self._parent.stop_signal is not None:
            return self._stopped()
        task = self._task
        self._run.progress_file(task.id).unlink(missing_ok=True)
        self._update(attempts=self._status.attempts + 1)
        if task.merges and task.lane is None:
            for index, task_id in enumerate(task.merges):
                shutil.rmtree(folder / f"shard-{index}", ignore_errors=True)
                shutil.copytree(
                    self._outputs[task_id], folder / f"shard-{index}", symlinks=True, copy_function=link_or_copy
                )
            return None
        with self._run.log(task.id).open("ab", buffering=0) as log:
            if self._status.attempts > 1:
                log.write(f"\n--- attempt {self._status.attempts} ---\n".encode())
            return self._supervise(
                build_invocation(self._run, task, plan, self._outputs, folder, self._status.attempts), log
            )

    def _supervise(self, invocation: Invocation, log: IO[bytes]) -> Failure | None:
        resources, parent = self._task.options.resources, self._parent
        log_start, oom_kills = log.tell(), kernel_oom_kills()
        try:
            child = subprocess.Popen(
                invocation.arguments,
                env=invocation.env,
                cwd=self._run.record.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal_when_orphaned(signal.SIGKILL),
            )
        except OSError as error:
            return Failure(Cause.FAILED, f"cannot start {error.filename or invocation.arguments[0]}: {error.strerror}")
        deadline = None if resources.time is None else time.monotonic() + resources.time.seconds
        interruption = None
        while child.pid not in parent.exited and interruption is None:
            if parent.stop_signal is not None:
                interruption = self._stopped()
            elif deadline is not None and time.monotonic() >= deadline:
                interruption = Failure(Cause.TIMEOUT, f"reached its time limit of {resources.time}")
            else:
                parent.wait(None if deadline is None else min(3600, max(0, deadline - time.monotonic())))
        parent.end_descendants(resources.grace.seconds)
        child.returncode = parent.exited.pop(child.pid, -signal.SIGKILL)
        # A child that was told to stop may exit with zero after a checkpoint, its work unfinished.
        if interruption is not None or child.returncode == 0:
            return interruption
        return explain_exit(child.returncode, self._run.log(self._task.id), log_start, oom_kills)
