"""A handle on a run: its statuses as they stand now, and waiting for it, cancelling it and fetching its outputs."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from ..backends import Activity
from ..backends.polling import Backoff
from ..backends.registry import backend_of
from ..base.errors import LaunchError
from ..lane import Display
from ..plugins import load_lane
from ..protocol import Progress
from ..spec.schema import Task
from ..store.changes import Changes
from ..store.history import find_run
from ..store.home import Home
from ..store.key_changes import name_some
from ..store.notices import failed_on_full_disk
from ..store.outputs import copy_output, damage
from ..store.readiness import Readiness
from ..store.records import Cause, State, TaskStatus
from ..store.runs import Run, overall_state
from ..store.unfinished import unfinished_output
from .requests import Notify
from .selecting import named_tasks

# How many tasks each refresh reads in turn, in case the note of a change was lost.
_READ_IN_TURN = 4
_SECONDS_BETWEEN_REMINDERS = 30


class RunHandle:
    def __init__(self, run: Run, notify: Notify) -> None:
        self.run = run
        self.backend = backend_of(run, notify)
        # By task id, as of the last `refresh`.
        self.statuses = dict.fromkeys(run.tasks, TaskStatus())
        # Whether any process or queued job may still change them.
        self.is_active = True
        self._notify = notify
        self._has_cancelled = False
        self._start_watching()
        self._readiness = Readiness(lambda task_id: self.statuses[task_id].state)
        # Why the statuses may be stale.
        self.problem: str | None = None
        self._displays: dict[str | None, Display] = {None: Display()}
        self.refresh()

    def _start_watching(self) -> None:
        # By task id, the task's place in the run, where it comes after those that it needs.
        self._unfinished = {task_id: place for place, task_id in enumerate(self.run.tasks)}
        self._running: dict[str, None] = {}
        self._turns = deque(self._unfinished)
        self._changes = Changes(self.run.folder)
        self._activity: Activity | None = None

    @classmethod
    def open(cls, run_id: str | None, notify: Notify) -> Self:
        """By the run's id, a part of that, or its name. With none, the latest run."""
        return cls(find_run(Home.find(), run_id), notify)

    @property
    def state(self) -> State:
        return overall_state(self.statuses.values())

    @property
    def has_surely_ended(self) -> bool:
        return not self.is_active and self.problem is None

    def refresh(self) -> list[str]:
        """Reads the statuses that may have changed, and returns the ids of the tasks whose state or attempt did."""
        # The backend is asked first: if nothing is active by then, the statuses that are read next are final.
        activity = self.backend.poll(self.run, self._unfinished)
        self.is_active = activity.is_active
        if activity.problem and activity.problem != self.problem:
            self._notify(f"warning: the statuses may be stale: {activity.problem}")
        self.problem = activity.problem
        reads_all = self._activity is None or not self.is_active or activity.is_unknown != self._activity.is_unknown
        to_read = list(self._unfinished) if reads_all else self._may_have_changed(activity)
        started, changed = self.run.touched_tasks() if reads_all else self.run.tasks, []
        self._activity = activity
        for task_id in to_read:
            status = self.run.status(task_id) if task_id in started else TaskStatus()
            if status.state.is_active:
                status = self._corrected(task_id, status, activity)
            if (status.state, status.attempts) != (self.statuses[task_id].state, self.statuses[task_id].attempts):
                changed.append(task_id)
            self.statuses[task_id] = status
            if not status.state.is_active:
                del self._unfinished[task_id]
            if status.state == State.RUNNING:
                self._running[task_id] = None
            else:
                self._running.pop(task_id, None)
        return changed

    def _may_have_changed(self, activity: Activity) -> list[str]:
        """It takes no longer for a large run than for a small one, unless the scheduler has news of many tasks."""
        found = {*self._running, *self._changes.take()}
        if self._activity is not None and activity is not self._activity:
            found.update(
                activity.ended, (task_id for task_id, _ in activity.waiting.items() ^ self._activity.waiting.items())
            )
        for _ in range(min(_READ_IN_TURN, len(self._unfinished))):
            while (task_id := self._turns.popleft()) not in self._unfinished:
                pass
            self._turns.append(task_id)
            found.add(task_id)
        return sorted(filter(self._unfinished.__contains__, found), key=self._unfinished.__getitem__)

    def _corrected(self, task_id: str, status: TaskStatus, activity: Activity) -> TaskStatus:
        """A stored status stays pending or running if its worker is gone, so the backend has to say what happened."""
        if activity.is_unknown:
            return replace(status, state=State.UNKNOWN, detail=f"it was {status.state} when last heard of")
        if self.is_active and task_id not in activity.ended:
            return replace(status, detail=activity.waiting.get(task_id, status.detail))
        if self._has_cancelled or self.run.is_cancelled(task_id):
            return replace(status, state=State.CANCELLED, cause=None, detail=None)
        if skipped := self._readiness.skipped(self.run.tasks[task_id], status, can_wait=False):
            return skipped
        if failed := failed_on_full_disk(self.run, status):
            return failed
        if task_id not in activity.ended and status.state == State.PENDING:
            return replace(status, state=State.SKIPPED, detail="the run's supervisor is gone")
        cause, detail = activity.ended.get(task_id, (Cause.LOST, "its worker is gone"))
        return replace(status, state=State.FAILED, cause=cause, detail=detail)

    def watch(self) -> Iterator[list[str]]:
        """Refreshes until the run has ended, and yields each time what `refresh` returned."""
        backoff = Backoff(shortest=0.003, longest=0.2, share=0.05)
        yield self.refresh()
        while self.is_active:
            backoff.sleep()
            yield self.refresh()

    def request_cancel(self) -> None:
        """Does not wait. Call it again at each refresh, since a submission under way puts a cancel off."""
        self.backend.cancel(self.run)
        self._has_cancelled = True

    def cancel(self) -> bool:
        """Stops the run, and waits until all its processes have ended. Returns whether it had any."""
        if not self.is_active:
            if not self.backend.has_strays(self.run):
                return False
            self._notify(f"note: ending the processes that run {self.run.id} left behind.")
            # Its tasks were taken for lost, and are read again as cancelled.
            self._start_watching()
        self.request_cancel()
        remind_at = time.monotonic() + 1
        for _ in self.watch():
            if not self.is_active:
                break
            self.request_cancel()
            if time.monotonic() >= remind_at:
                self._notify(
                    f"Waiting for run {self.run.id} to stop. Its tasks have resources.grace to save their work."
                )
                remind_at += _SECONDS_BETWEEN_REMINDERS
        return True

    def cancel_tasks(self, tasks: Sequence[Task]) -> bool:
        """Stops these tasks, and waits until they have ended. Returns whether any had not ended already."""
        if not (active := [task.id for task in tasks if self.statuses[task.id].state.is_active]):
            return False
        self.backend.cancel_tasks(self.run, active)
        for _ in self.watch():
            if not any(self.statuses[task_id].state.is_active for task_id in active):
                break
        return True

    def tasks(self) -> list[tuple[Task, TaskStatus]]:
        return [(task, self.statuses[task.id]) for task in self.run.record.tasks]

    def running(self) -> list[str]:
        return list(self._running)

    @property
    def ended_count(self) -> int:
        return len(self.statuses) - len(self._unfinished)

    def progress(self, task_id: str) -> Progress | None:
        return self.run.progress(task_id) if self.statuses[task_id].state == State.RUNNING else None

    def outputs(self) -> dict[str, Path]:
        """By the id of each finished task. On a backend with a file system of its own they are here after `fetch`."""
        return {task_id: output for task_id, status in self.statuses.items() if (output := self.run.output(status))}

    def check_outputs(self) -> None:
        """Adds a warning to the status of each task whose output here is no longer what the task published."""
        for task_id, output in self.outputs().items():
            status = self.statuses[task_id]
            if (self.backend.shares_files or output.is_dir()) and (problem := damage(self.run, status)):
                self.statuses[task_id] = replace(status, warnings=(*status.warnings, self._damage_message(problem)))

    def _damage_message(self, problem: str) -> str:
        verb = "resume" if self.backend.shares_files else "fetch"
        return f"its output is not as it was published: {problem}. `launch {verb} {self.run.id}` mends it."

    def display(self, task: Task) -> Display:
        """How the task's lane wants its results shown."""
        if task.lane not in self._displays:
            try:
                self._displays[task.lane] = load_lane(str(task.lane)).display
            except LaunchError as error:
                self._notify(f"note: the results of {task.lane} are shown as a command's would be, since {error}")
                self._displays[task.lane] = Display()
        return self._displays[task.lane]

    def select(self, name: str | None) -> list[Task]:
        """The tasks of a step, one task with its shards, or with no name all of them."""
        tasks = self.run.record.tasks
        return list(tasks) if name is None else named_tasks(tasks, name, f"run {self.run.id}")

    def logs(self, tasks: Sequence[Task], *, follow: bool = False) -> Iterator[tuple[Task, Path]]:
        """Brings each task's log up to date, and yields it. With `follow`, again and again until the task ends."""
        for _ in self.watch():
            self.backend.fetch_logs(self.run, [task.id for task in tasks])
            yield from ((task, self.run.log(task.id)) for task in tasks)
            tasks = [task for task in tasks if self.statuses[task.id].state.is_active]
            if not (follow and tasks):
                return

    def fetch(self, tasks: Sequence[Task], copy_to: Path | None = None) -> dict[str, Path]:
        """Brings the tasks' logs and outputs to this machine. Returns where each output is, or where its copy is.

        Of a task that failed or was cancelled, that is what it had written by then.
        """
        outputs = {task.id: output for task in tasks if (output := self._output_or_unfinished(task.id))}
        if copy_to and (taken := [copy_to / task_id for task_id in outputs if (copy_to / task_id).exists()]):
            raise LaunchError(f"{taken[0]} exists, and would be overwritten. Move it, or give --to another folder.")
        self.backend.fetch_logs(self.run, [task.id for task in tasks])
        for task_id, output in outputs.items():
            if (status := self.statuses[task_id]).output:
                self.backend.fetch_output(self.run, status)
                if problem := damage(self.run, status):
                    raise LaunchError(f"{task_id}: {self._damage_message(problem)}")
            if copy_to:
                outputs[task_id] = copy_output(output, copy_to.absolute() / task_id)
        if partial := [task_id for task_id in outputs if not self.statuses[task_id].output]:
            self._notify(f"warning: {name_some(partial)} did not finish, so that output is partial.")
        if missing := len(tasks) - len(outputs):
            self._notify(f"note: {missing} of {len(tasks)} tasks have no output. See `launch status {self.run.id}`.")
        return outputs

    def _output_or_unfinished(self, task_id: str) -> Path | None:
        status = self.statuses[task_id]
        if status.state not in (State.FAILED, State.CANCELLED) or not status.attempts:
            return self.run.output(status)
        self.backend.fetch_unfinished(self.run, task_id, status)
        folder = unfinished_output(self.run, task_id, status)
        return folder if folder and any(folder.iterdir()) else None
