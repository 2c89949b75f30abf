"""Carries one task to its end on the machine that it was given. The same code serves every backend."""

import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.errors import LaunchError
from ..base.files import read_json, try_lock
from ..base.phases import DISK
from ..lane import link_or_copy
from ..protocol import Usage
from ..rules.here import raise_refusals
from ..rules.plan import Plan
from ..store.code import Code
from ..store.notices import note_full_disk, shortage
from ..store.readiness import Readiness
from ..store.records import Cause, State, TaskStatus
from ..store.runs import Run
from .allocation import Allocation, plan_for
from .attempt import TIME_WARNING, Attempt, stop_reason
from .causes import Failure
from .folders import WorkingFolders
from .invocation import Invocation, build_invocation, earlier_outputs
from .lease import LeasedRun
from .live_curves import LiveCurves
from .meter import OVER_BUDGET, Meter
from .node import node_command
from .processes import Parent
from .production import Production
from .retries import count_failure
from .timesheet import Timesheet
from .utilization import Utilization


class _Cancelled(BaseException):
    pass


class Worker:
    """SIGTERM means preemption, or a cancel if the run or the task has a request for one, and SIGINT always a cancel.

    SIGHUP means that whoever supervised the worker is gone, and SIGUSR2 that its allocation is about to end.
    """

    def __init__(self, run: Run, task_id: str, allocation: Allocation, code: Code | None = None) -> None:
        """Whoever forks many workers passes the run's `code`, so that it is read once."""
        self._parent = Parent(TIME_WARNING)
        self._run = run
        self._lease = run.lease if isinstance(run, LeasedRun) else None
        self._task = run.placed_task(task_id)
        self._allocation = allocation
        self._code = code or Code.read(run)
        self._status = run.status(task_id)
        self._timesheet = Timesheet(self._status.phases)

    def work(self) -> TaskStatus:
        """Runs the task, and returns its final status. That is pending if the backend is to start the task again."""
        if not self._status.state.is_active:
            return self._status
        try:
            return self._work()
        except OSError as error:
            note_full_disk(self._run, error)
            return replace(self._status, state=State.FAILED)

    def _work(self) -> TaskStatus:
        readiness = Readiness(lambda need: self._run.status(need).state)
        if skipped := readiness.skipped(self._task, self._status, can_wait=False):
            self._update(state=State.CANCELLED if self._is_cancelled() else skipped.state, detail=skipped.detail)
            return self._status
        try:
            failure = self._start() or self._produce(self._plan())
        except _Cancelled:
            failure = Failure(Cause.PREEMPTED, "the run was cancelled")
        except (LaunchError, OSError) as error:
            failure = Failure(Cause.FAILED, str(error), shortage(error, self._run.folder))
        if failure is None:
            self._update(finished=time.time())
        elif self._is_cancelled() and failure.cause in (Cause.PREEMPTED, Cause.LOST):
            detail = failure.detail if failure.detail == OVER_BUDGET.detail else None
            self._update(state=State.CANCELLED, detail=detail, finished=time.time())
        elif self._status.state == State.PENDING:
            self._update(cause=failure.cause, detail=failure.detail)
        else:
            reasons = {"cause": failure.cause, "detail": failure.detail, "diagnosis": failure.diagnosis}
            self._update(state=State.FAILED, finished=time.time(), **reasons)
        return self._status

    def _update(self, **changes: Any) -> None:
        self._status = replace(self._status, **changes)
        self._run.set_status(self._task.id, self._status)

    def _is_cancelled(self) -> bool:
        return self._parent.stop_signal == signal.SIGINT or self._run.is_cancelled(self._task.id)

    def _count_and_may_retry(self, failure: Failure) -> bool:
        self._status, may_retry = count_failure(self._status, failure, self._task.options.retry)
        return may_retry and not self._is_cancelled()

    def _start(self) -> Failure | None:
        if self._is_cancelled():
            return Failure(Cause.PREEMPTED, "the run was cancelled")
        lost = Failure(Cause.LOST, "its node or worker ended without a result")
        if self._status.state == State.RUNNING and not self._count_and_may_retry(lost):
            return lost
        self._update(state=State.RUNNING, cause=None, detail=None, started=self._status.started or time.time())
        return None

    def _plan(self) -> Plan:
        plan = plan_for(self._run, self._task, self._allocation)
        self._status = replace(self._status, plan=plan)
        raise_refusals(plan, "the task")
        if missing := [name for name in self._task.options.secrets if not os.environ.get(name)]:
            raise LaunchError(f"the secret {missing[0]} did not reach the task. Export it, or see the site's settings.")
        return plan

    def _produce(self, plan: Plan) -> Failure | None:
        """Finds the output in the cache, or makes it in a folder that is renamed once it is whole."""
        run, has_locks = self._run, self._allocation.has_locks
        with self._until_cancelled():
            if self._lease and self._lease.abandoned():
                WorkingFolders(run, self._task, has_locks=has_locks).move_away(self._lease, self._status.key)
                self._lease.forget_abandoned()
            production = Production(run, self._task.id, plan, self._code, self._status.key, has_locks=has_locks)
        if key := production.key:
            # Recorded before the work starts, so that `gc` leaves this entry alone.
            self._update(key=key)
        lock = self._wait_for(run.home.cache / f"{key}.lock") if key and has_locks else nullcontext()
        if lock is None:
            return self._leave_for_backend(stop_reason(self._parent))
        with lock:
            if found := production.find(self._status):
                self._status = found
                return None
            if failure := self._attempt_with_retries(plan, production.begin()):
                production.leave_unfinished()
                return failure
            with self._timesheet.phase(DISK):
                self._publish(production)
            self._status = replace(self._status, phases=self._phases())
        return None

    def _publish(self, production: Production) -> None:
        with self._until_cancelled():
            seal = production.seal()
        if self._lease:
            # NFS may remember a folder that is gone, but a write has to go to its server.
            self._update()
        self._status = production.publish(self._status, seal, self._lease)

    def _phases(self) -> dict[str, float]:
        """A command does not say what its time goes to."""
        return self._timesheet.seconds() if self._task.lane else {}

    @contextmanager
    def _until_cancelled(self) -> Iterator[None]:
        """Hashing and flushing large files can take minutes, and a cancel does not wait for them."""

        def stop(number: int, frame: object) -> None:
            self._parent.stop_signal = number
            if self._is_cancelled():
                raise _Cancelled

        handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _wait_for(self, path: Path) -> AbstractContextManager[object] | None:
        """Waits for the lock of a cache entry, which another run may be making. None if told to stop meanwhile."""
        holder = f"{self._run.id}/{self._task.id}".encode() if self._lease else b""
        while (lock := try_lock(path)) is None and self._parent.stop_signal is None:
            if self._lease and path.read_bytes() == holder:
                # A lost worker of this very task has it, and may hang for ever. It can no longer publish.
                self._lease.guard(path).unlink()
            self._parent.wait(0.2)
        if lock is not None:
            with suppress(OSError):
                lock.truncate(0)
                os.write(lock.fileno(), holder)
        return lock

    def _leave_for_backend(self, failure: Failure) -> Failure:
        """Leaves a remote task pending if it has retries left, so that its scheduler starts it in a new allocation."""
        if self._allocation.is_remote and self._count_and_may_retry(failure):
            self._status = replace(self._status, state=State.PENDING)
        return failure

    def _attempt_with_retries(self, plan: Plan, folder: Path) -> Failure | None:
        while failure := self._attempt(plan, folder):
            if failure.cause == Cause.LOST or (
                self._allocation.is_remote and failure.cause in (Cause.PREEMPTED, Cause.TIMEOUT)
            ):
                return self._leave_for_backend(failure)
            if not self._count_and_may_retry(failure):
                return failure
            if failure.cause == Cause.PREEMPTED and self._parent.stop_signal == signal.SIGTERM:
                self._parent.stop_signal = None
        return None

    def _attempt(self, plan: Plan, folder: Path) -> Failure | None:
        if self._parent.stop_signal is not None:
            return stop_reason(self._parent)
        run, task = self._run, self._task
        meter = Meter(run, task, plan, self._status, self._update, has_locks=self._allocation.has_locks)
        if meter.is_over_budget():
            return OVER_BUDGET
        run.progress_file(task.id).unlink(missing_ok=True)
        run.usage_file(task.id).unlink(missing_ok=True)
        self._update(attempts=self._status.attempts + 1)
        if task.merges and task.lane is None:
            outputs = earlier_outputs(run, task)
            for index, task_id in enumerate(task.merges):
                shutil.rmtree(folder / f"shard-{index}", ignore_errors=True)
                shutil.copytree(outputs[task_id], folder / f"shard-{index}", symlinks=True, copy_function=link_or_copy)
            return None
        if self._status.attempts > 1:
            with run.log(task.id).open("a") as log:
                log.write(f"\n--- attempt {self._status.attempts} ---\n")
        started, utilization = time.monotonic(), Utilization(plan.target.real_cards)
        failure = Attempt(
            invocation=self._invocation(plan, folder),
            resources=task.options.resources,
            folder=folder,
            log=run.log(task.id),
            secrets=run.secrets,
            seconds_used=self._status.seconds_used,
            deadline=self._allocation.deadline,
            meter=meter,
            utilization=utilization,
            lease=self._lease,
            curves=None if task.lane else LiveCurves(folder, run.progress_file(task.id)),
        ).supervise(self._parent)
        if self._lease:
            self._lease.check()
        usage, status = self._usage(), self._status
        self._timesheet.add_attempt(usage)
        is_oom = failure is not None and failure.cause == Cause.OOM
        self._status = replace(
            status,
            **meter.reading(),
            seconds_used=status.seconds_used + time.monotonic() - started,
            host_mib=max(status.host_mib or 0, self._parent.peak_kib // 1024),
            device_mib=usage.device_mib,
            phases=self._phases(),
            gpu_busy=utilization.share,
            too_large=usage.memory_settings if is_oom and usage.can_lower else status.too_large,
        )
        return failure and replace(failure, can_lower=usage.can_lower)

    def _usage(self) -> Usage:
        with suppress(OSError, ValueError):
            return read_json(Usage, self._run.usage_file(self._task.id))
        return Usage()

    def _invocation(self, plan: Plan, folder: Path) -> Invocation:
        if self._task.options.resources.nodes == 1:
            return build_invocation(self._run, self._task, plan, folder, self._status.attempts)
        on_node = node_command(self._run, self._task.id, folder, self._allocation.address)
        return Invocation([*self._allocation.on_each_node, *on_node], dict(os.environ), self._run.folder)
