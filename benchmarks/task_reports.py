"""Prints the figures of each task of a run as soon as the task ends, so that a run that is cut short still has some."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from measuring import Measured, disk_mib_beside_models, peak_between

from launcher.base.logs import tail
from launcher.cli.render.text import show
from launcher.store.home import Home
from launcher.store.records import State, TaskStatus
from launcher.store.runs import Run, run_ids

_DISK_SAMPLE_SECONDS = 0.5
_LOG_LINES = 30
_LONGEST_LINE = 300


def gib(mib: float | None) -> str:
    return "?" if mib is None else f"{mib / 1024:.2f} GiB"


def print_end_of(log: Path) -> None:
    for line in tail(log, _LOG_LINES):
        print(f"  | {line[:_LONGEST_LINE]}")


def _listed(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())


class TaskReports:
    """Observes the one run in `home`. `predicted` has the verdicts of `launch check` by task id."""

    def __init__(self, home: Path, predicted: Mapping[str, Mapping[str, Any]], limit: float | None) -> None:
        self._home, self._predicted, self._limit = Home(home), predicted, limit
        self._run: Run | None = None
        self._has_begun = False
        self._sampled_at = time.time()
        # By task id, the seconds under each label of its progress bar.
        self._stages: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.disk_mib: dict[float, float] = {}
        self.ended: dict[str, TaskStatus] = {}

    def __call__(self, measured: Measured, processes: Sequence[psutil.Process]) -> None:
        now = time.time()
        elapsed, self._sampled_at = now - self._sampled_at, now
        if self._limit and processes and now - measured.started > self._limit:
            print(f"Cancelling the run after {self._limit:g} s.")
            os.kill(processes[0].pid, signal.SIGINT)
            self._limit = None
        if now - next(reversed(self.disk_mib), 0) >= _DISK_SAMPLE_SECONDS:
            self.disk_mib[now] = disk_mib_beside_models(self._home.path, processes)
        if not (run := self._find_run()):
            return
        statuses = {task_id: run.status(task_id) for task_id in run.tasks if task_id not in self.ended}
        if not self._has_begun and (starts := [status.started for status in statuses.values() if status.started]):
            print(f"Before the first task: {min(starts) - measured.started:.1f} s")
            self._has_begun = True
        for task_id, status in statuses.items():
            if status.state == State.RUNNING:
                progress = run.progress(task_id)
                self._stages[task_id][progress.label if progress else "before any"] += elapsed
            elif not status.state.is_active:
                self.ended[task_id] = status
                self._print(run, task_id, status, measured)

    def _find_run(self) -> Run | None:
        if self._run is None and (found := run_ids(self._home)):
            self._run = Run(self._home, found[0])
        return self._run

    def host_mib(self, measured: Measured) -> float:
        """The samples can miss a short peak, which the kernel's count for the largest process has."""
        return max(*measured.memory_mib.values(), *(status.host_mib or 0 for status in self.ended.values()), 0)

    def _print(self, run: Run, task_id: str, status: TaskStatus, measured: Measured) -> None:
        if status.started is None or status.finished is None:
            print(f"{task_id}: {status.state}")
            return
        span = status.started, status.finished
        host_mib = max(peak_between(measured.memory_mib, *span), status.host_mib or 0)
        busy = "?" if status.gpu_busy is None else f"{status.gpu_busy:.0%}"
        attempts = f" and {status.attempts} attempts" if status.attempts > 1 else ""
        print(
            f"{task_id}: {status.state} in {status.finished - status.started:.1f} s{attempts}, busy {busy}, "
            f"host {gib(host_mib)}, device {gib(status.device_mib)}, disk {gib(peak_between(self.disk_mib, *span))}"
        )
        print(f"  phases: {_listed(status.phases)}\n  progress bars: {_listed(self._stages[task_id])}")
        if verdict := self._predicted.get(task_id):
            host, device, disk = (gib(verdict[name]) for name in ("host_mib", "peak_mib", "disk_mib"))
            print(f"  check: host {host}, device {device} with CUDA's context, disk {disk} with the task's own model")
        if status.metrics:
            print("  " + " ".join(f"{name}={show(value)}" for name, value in status.metrics.items())[:_LONGEST_LINE])
        for warning in status.warnings:
            print(f"  warning: {warning[:_LONGEST_LINE]}")
        if not status.state.is_done:
            print(f"  {status.detail or status.state}")
            print_end_of(run.log(task_id))
