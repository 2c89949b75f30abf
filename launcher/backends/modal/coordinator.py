"""Runs a graph on Modal from a small container there, so that no submitter need stay and no GPU waits for an input."""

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
from ...store.readiness import Readiness
from ...store.records import State, TaskStatus
from ...store.runs import Run
from ...worker.inputs import Inputs
from ..polling import Backoff
from .records import SUBMISSION, SUMMARY, Submission, Summary
from .remote import Function, ModalError, cancel_call, outcome_of, within

_MOST_ERRORS_IN_A_ROW = 20
# How long a cancelled worker has, after its grace time, to record its end.
_CANCEL_SECONDS = 30


class Coordinator:
    """All that it knows is on the volume, so one that is preempted starts again where it was."""

    def __init__(self, volume: modal.Volume, run: Run, functions: Sequence[Function]) -> None:
        self._volume, self._run, self._functions = volume, run, functions
        within("reloading the volume", volume.reload)
        self._submission = read_json(Submission, run.folder / SUBMISSION)
        self._summary = Summary(submission=self._submission.id)
        with suppress(FileNotFoundError):
            earlier = read_json(Summary, run.folder / SUMMARY)
            self._summary = earlier if earlier.submission == self._submission.id else self._summary
        self._readiness = Readiness(lambda task_id: self._summary.statuses[task_id].state)
        self._code = Code.read(run)
        self._published: object = None
        self._cancelled_at: float | None = None
        self._prepare_folders()
        for task_id in run.tasks:
            self._read(task_id)
        within("committing the volume", volume.commit)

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
        backoff, errors = Backoff(shortest=0.2, longest=5, share=0.02), 0
        while True:
            try:
                self._poll_and_start()
                errors = 0
            except ModalError:
                if (errors := errors + 1) > _MOST_ERRORS_IN_A_ROW:
                    raise
            summary, elapsed = self._summary, time.monotonic() - backoff.started
            if not errors and not summary.calls and not any(each.state.is_active for each in summary.statuses.values()):
                return True
            if not errors and elapsed > self._submission.seconds:
                return False
            backoff.sleep(at_least=errors)

    def _poll_and_start(self) -> None:
        summary = self._summary
        # Asked before the reload, so that what an ended call wrote is seen.
        outcomes = {task_id: outcome_of(call) for task_id, call in summary.calls.items()}
        within("reloading the volume", self._volume.reload)
        # The budget is kept here, since a worker sees the others' costs only as they were when its container started.
        if is_spent(self._run.record.max_cost, summary.statuses.values()):
            self._run.cancel_request.touch()
        if self._cancelled_at is None and self._run.cancel_request.exists():
            for call in summary.calls.values():
                cancel_call(call)
            self._cancelled_at = time.monotonic()
        for task_id, outcome in outcomes.items():
            self._read(task_id)
            if outcome is not None:
                self._settle(self._run.tasks[task_id], outcome.error or outcome.value)
        try:
            for task in self._run.record.tasks:
                if summary.statuses[task.id].state.is_active and task.id not in summary.calls:
                    self._advance(task)
        finally:
            self._publish()

    def _read(self, task_id: str) -> None:
        run, summary = self._run, self._summary
        summary.statuses[task_id] = run.status(task_id)
        summary.progress.pop(task_id, None)
        with suppress(FileNotFoundError):
            summary.log_bytes[task_id] = run.log(task_id).stat().st_size
        if progress := run.progress(task_id):
            summary.progress[task_id] = progress

    def _mark(self, task_id: str, status: TaskStatus) -> None:
        self._run.set_status(task_id, status)
        self._summary.statuses[task_id] = status

    def _settle(self, task: Task, problem: str | None) -> None:
        """Forgets a call that has ended, and counts a loss if its worker left no result."""
        summary, status = self._summary, self._summary.statuses[task.id]
        if self._cancelled_at is not None:
            # A cancelled call ends at once, and its container only after the checkpoint.
            waited = time.monotonic() - self._cancelled_at
            if status.state == State.RUNNING and waited < task.options.resources.grace.seconds + _CANCEL_SECONDS:
                return
        elif problem and status.state.is_active:
            summary.losses[task.id] = summary.losses.get(task.id, 0) + 1
            if summary.losses[task.id] > task.options.retry.lost:
                self._mark(task.id, status.lost(problem))
        del summary.calls[task.id]

    def _advance(self, task: Task) -> None:
        """Cancels, skips or starts a task that has no call, or leaves it waiting."""
        run, summary, status = self._run, self._summary, self._summary.statuses[task.id]
        if self._cancelled_at is not None:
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
            index = self._submission.function_of[task.id]
            arguments = (self._volume, str(run.home.path), run.id, task.id, self._submission.stop_after[index])
            call = within(f"starting {task.id}", partial(self._functions[index].spawn, *arguments))
            summary.calls[task.id] = call.object_id

    def _cached(self, task: Task) -> TaskStatus | None:
        """Looks in the cache, so that no GPU is started for a hit. On an error the worker runs, and records it."""
        with suppress(LaunchError, OSError):
            if task.cache and (plan := self._run.submitted_plan(task.id)):
                key = Inputs(self._run, task.id, plan, self._code).key
                return cache.lookup(self._run.home, key.name, TaskStatus(plan=plan)) if key else None
        return None

    def _publish(self) -> None:
        if (document := unstructure(self._summary)) != self._published:
            write_json(self._run.folder / SUMMARY, document)
            within("committing the volume", self._volume.commit)
            self._published = document
