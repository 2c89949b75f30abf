"""Runs a graph on Modal from a small container there, so that no submitter need stay and no GPU waits for an input."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import modal

from ...base.errors import LaunchError
from ...base.files import read_json, write_json
from ...base.typed import unstructure
from ...spec.schema import Task
from ...store import cache
from ...store.code import Code
from ...store.costs import is_spent
from ...store.outputs import damage
from ...store.readiness import Readiness
from ...store.records import Cause, State, TaskStatus
from ...store.runs import Run
from ...store.runtimes import Runtimes
from ...worker.inputs import find_hit
from ..polling import Backoff
from .log_pieces import cut_piece
from .records import SUBMISSION, SUMMARY, Submission, Summary, presence_file
from .remote import OUTAGE_SECONDS, Function, ModalError, Outcome, cancel_call, outcome_of, persistently, within

# How long a container may outlive its call's cancel or timeout before Modal has killed it.
_LINGERING_SECONDS = 75
_CONFIRMATION_SECONDS = 300


def confirmed_submission(volume: modal.Volume, run: Run, submission_id: str) -> Submission:
    """Waits until the submitter has recorded this call. A run that it could neither see nor cancel must not start."""
    backoff = Backoff(shortest=0.2, longest=5, share=0.1)
    while time.monotonic() - backoff.started < _CONFIRMATION_SECONDS:
        persistently("reloading the volume", volume.reload)
        if (submission := read_json(Submission, run.folder / SUBMISSION)).id != submission_id:
            break
        if submission.call:
            return submission
        backoff.sleep()
    raise LaunchError("the submitter ended before it had recorded the run")


class Coordinator:
    """All that it knows is on the volume, so one that is preempted starts again where it was."""

    def __init__(self, volume: modal.Volume, run: Run, submission: Submission, functions: Sequence[Function]) -> None:
        self._volume, self._run, self._submission, self._functions = volume, run, submission, functions
        self._backoff = Backoff(shortest=0.2, longest=5, share=0.02)
        self._summary = Summary(submission=self._submission.id)
        with suppress(FileNotFoundError):
            earlier = read_json(Summary, run.folder / SUMMARY)
            self._summary = earlier if earlier.submission == self._submission.id else self._summary
        self._readiness = Readiness(lambda task_id: self._summary.statuses[task_id].state)
        self._code = Code.read(run)
        self._published: object = None
        # The ids of the tasks that are cancelled, by themselves or with the whole run.
        self._cancelled: set[str] = set()
        # By task id, when its call was first seen to have ended.
        self._ended_at: dict[str, float] = {}
        self._prepare_folders()
        # This container has no card, so the steps' environments are built here, on the volume.
        unfinished = [task for task in run.record.tasks if run.status(task.id).state.is_active]
        Runtimes.of_run(run).prepare(unfinished, print, has_locks=False)
        for task_id in run.tasks:
            self._read(task_id)
        persistently("committing the volume", volume.commit)

    def _prepare_folders(self) -> None:
        run = self._run
        run.home.create()
        for name, target in self._submission.links.items():
            if not (link := run.folder / name).is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        for folder in (run.directory, run.folder / "tasks"):
            folder.mkdir(parents=True, exist_ok=True)

    def coordinate(self) -> bool:
        """Returns True when the run has ended, or False when this call nears its time limit and needs a successor."""
        backoff, summary, last_success = self._backoff, self._summary, time.monotonic()
        while True:
            if self._published:
                backoff.sleep()
            try:
                self._poll_and_start()
            except (ModalError, OSError) as error:
                if (failing := time.monotonic() - last_success) > OUTAGE_SECONDS:
                    raise
                print(error, flush=True)
                backoff.sleep(at_least=failing / 4)
                continue
            last_success = time.monotonic()
            if not summary.calls and not any(each.state.is_active for each in summary.statuses.values()):
                return True
            if last_success - backoff.started > self._submission.seconds:
                return False

    def _poll_and_start(self) -> None:
        summary = self._summary
        # Asked before the reload, so that what an ended call wrote is seen.
        outcomes = {task_id: outcome_of(call) for task_id, call in summary.calls.items()}
        within("reloading the volume", self._volume.reload)
        # The budget is kept here, since a worker sees the others' costs only as they were when its container started.
        if is_spent(self._run.record.max_cost, summary.statuses.values()):
            self._run.cancel_request.touch()
        cancelled = set(self._run.tasks) if self._run.cancel_request.exists() else self._run.cancelled_tasks()
        for task_id in (cancelled - self._cancelled) & summary.calls.keys():
            cancel_call(summary.calls[task_id])
        self._cancelled |= cancelled
        for task_id, outcome in outcomes.items():
            self._read(task_id)
            if outcome is not None:
                self._settle(self._run.tasks[task_id], outcome)
        try:
            for task in self._run.record.tasks:
                if summary.statuses[task.id].state.is_active and task.id not in summary.calls:
                    self._advance(task)
        finally:
            self._publish()

    def _read(self, task_id: str) -> None:
        run, summary = self._run, self._summary
        status = run.status(task_id)
        if task_id in summary.calls and not status.state.is_active:
            # A background commit may hold the status without the output, so a result counts once its call has ended.
            status = replace(status, state=State.RUNNING, cause=None, detail=None, output=None, finished=None)
        summary.statuses[task_id] = status
        summary.progress.pop(task_id, None)
        with suppress(FileNotFoundError):
            cut_piece(run, task_id, summary)
        if progress := run.progress(task_id):
            summary.progress[task_id] = progress

    def _mark(self, task_id: str, status: TaskStatus) -> None:
        self._run.set_status(task_id, status)
        self._summary.statuses[task_id] = status

    def _settle(self, task: Task, outcome: Outcome) -> None:
        """Forgets a call that has ended, and counts a loss if its worker left no whole result."""
        run, summary = self._run, self._summary
        if self._may_linger(task, outcome):
            return
        status, problem = run.status(task.id), outcome.error or outcome.value
        if status.state.is_done and (missing := damage(run, status)):
            problem = f"its output did not reach the volume whole: {missing}"
            status = replace(status, state=State.PENDING, output=None, version=None, finished=None)
            run.set_status(task.id, status)
        # A worker that reached the call's timeout, and stopped by itself, has counted that already.
        elif _is_timeout(outcome) and status.state == State.PENDING and status.cause == Cause.TIMEOUT:
            problem = None
        summary.statuses[task.id] = status
        if problem and status.state.is_active and task.id not in self._cancelled:
            summary.losses[task.id] = summary.losses.get(task.id, 0) + 1
            if summary.losses[task.id] > task.options.retry.lost:
                self._mark(task.id, status.lost(problem))
        del summary.calls[task.id], summary.tickets[task.id], self._ended_at[task.id]

    def _may_linger(self, task: Task, outcome: Outcome) -> bool:
        """A call that is cancelled or timed out ends at once, and its container only after the checkpoint."""
        waited = time.monotonic() - self._ended_at.setdefault(task.id, time.monotonic())
        if outcome.error and (task.id in self._cancelled or _is_timeout(outcome)) and waited < _LINGERING_SECONDS:
            with suppress(FileNotFoundError):
                return presence_file(self._run, task.id).read_text() == self._summary.tickets[task.id]
        return False

    def _advance(self, task: Task) -> None:
        """Cancels, skips or starts a task that has no call, or leaves it waiting."""
        run, summary, status = self._run, self._summary, self._summary.statuses[task.id]
        if task.id in self._cancelled:
            self._mark(task.id, replace(status, state=State.CANCELLED, cause=None, detail=None))
        elif skipped := self._readiness.skipped(task, status):
            self._mark(task.id, skipped)
        elif self._readiness.is_ready(task) and len(summary.calls) < self._submission.max_parallel:
            if hit := self._cached(task):
                cache.record_hit(run, task.id, hit)
                self._read(task.id)
                return
            # The worker must find the statuses of the tasks before it.
            self._publish()
            index, ticket = self._submission.function_of[task.id], os.urandom(8).hex()
            arguments = (self._volume, str(run.home.path), run.id, task.id, self._submission.stop_after[index], ticket)
            call = within(f"starting {task.id}", partial(self._functions[index].spawn, *arguments))
            summary.calls[task.id], summary.tickets[task.id] = call.object_id, ticket

    def _cached(self, task: Task) -> TaskStatus | None:
        """Looks in the cache, so that no GPU is started for a hit."""
        plan = self._run.submitted_plan(task.id)
        # The packages of a step's own image are not in this container.
        return find_hit(self._run, task, plan, self._code) if plan and not task.options.image else None

    def _publish(self) -> None:
        if (document := unstructure(self._summary)) != self._published:
            write_json(self._run.folder / SUMMARY, document)
            within("committing the volume", self._volume.commit)
            self._published = document


def _is_timeout(outcome: Outcome) -> bool:
    return str(outcome.error).startswith(modal.exception.FunctionTimeoutError.__name__)
