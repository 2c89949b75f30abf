"""What `run`, `status`, `resume` and `cancel` print about a run."""

import glob
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, starmap
from pathlib import Path

import click

from ...base.logs import tail
from ...base.secrets import hide
from ...base.text import shorten
from ...control.documents import differing_plans, run_document
from ...control.handle import RunHandle
from ...control.notifying import notification_problem
from ...protocol import Progress
from ...report.results import brevity_note, brief_metrics, metric_tables
from ...spec.gathers import as_written
from ...spec.schema import Task, describe_point
from ...store.costs import is_spent, money, total_cost
from ...store.key_changes import name_some
from ...store.records import State, TaskStatus
from .text import clock, folded_table, local_time, notify, print_json, printable, say, show, table

_LAST_LINES = 15
_LONGEST_LINE = 500
_MOST_FAILURES_SHOWN = 5
_MOST_WARNINGS_SHOWN = 50
# A task with more metrics than this has them in a table of results.
_MOST_INLINE_METRICS = 3
_MOST_LATEST_VALUES = 4
_LONGEST_CURVE_NAME = 30


def describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return ""
    count = f" {progress.done}/{progress.total}" if progress.total else ""
    left = f", {clock(progress.ends - time.time())} left" if progress.ends else ""
    latest = islice(progress.values.items(), _MOST_LATEST_VALUES)
    values = "".join(f" {shorten(name, _LONGEST_CURVE_NAME)}={show(value)}" for name, value in latest)
    return printable(f"{progress.label}{count}{left}{values}")


def elapsed(status: TaskStatus) -> str:
    ended = time.time() if status.state == State.RUNNING else status.finished
    return "" if status.started is None or ended is None else clock(ended - status.started)


def print_summary(handle: RunHandle, *, as_json: bool) -> None:
    _explain_trouble(handle)
    if as_json:
        print_json(run_document(handle))
    else:
        if note := brevity_note(handle.run, handle.tasks()):
            notify(f"note: {note}")
        large = ((task, status) for task, status in handle.tasks() if len(status.metrics) > _MOST_INLINE_METRICS)
        tables = _task_table(handle), *starmap(folded_table, metric_tables(large))
        parts = _heading(handle), *tables, _picks(handle), _resumes(handle), _artifacts(handle)
        click.echo("\n\n".join(filter(None, parts)))


def _heading(handle: RunHandle) -> str:
    plans = [status.plan for status in handle.statuses.values() if status.plan]
    targets = dict.fromkeys(str(plan.target) for plan in plans if plan.target.on_gpu or plan.target.cpu_fallback)
    where = f" on {'; '.join(targets)}" if targets else ""
    cost = f", at a cost of {spent}" if (spent := money(total_cost(handle.statuses.values()))) else ""
    return printable(f"Run {handle.run.id} ({handle.run.record.name}){where}: {handle.state}{cost}")


def _task_table(handle: RunHandle) -> str:
    def result(task_id: str, status: TaskStatus) -> str:
        if len(status.metrics) > _MOST_INLINE_METRICS:
            return ""
        metrics = " ".join(f"{name}={show(value)}" for name, value in brief_metrics(status))
        if status.diagnosis:
            return f"{status.diagnosis.why} {status.diagnosis.fix}"
        return metrics or status.detail or describe_progress(handle.progress(task_id))

    rows = ((task.label, now.state, now.cause, elapsed(now), result(task.id, now)) for task, now in handle.tasks())
    return table(("task", "state", "cause", "time", "result"), rows)


def _picks(handle: RunHandle) -> str:
    lines = (
        f"{as_written(name)} is {pick.task}{f' ({describe_point(pick.point)})' * bool(pick.point)}: {show(pick.value)}"
        for status in handle.statuses.values()
        for name, pick in status.picks.items()
    )
    return "\n".join(map(printable, dict.fromkeys(lines)))


def _resumes(handle: RunHandle) -> str:
    lines = []
    for resume in handle.run.record.resumes:
        edited = [f"{name_some(resume.changed_files)} changed"] if resume.changed_files else []
        changes = [*["--code"] * resume.takes_code, *edited, *resume.changed_options]
        lines.append(printable(f"Resumed at {local_time(resume.time)}: {'; '.join(changes)}"))
    return "\n".join(lines)


def _artifacts(handle: RunHandle) -> str:
    """Where to find what the job was run for: the artifacts of the last step that leaves any."""
    outputs = handle.outputs()
    if not handle.backend.shares_files and not all(output.is_dir() for output in outputs.values()):
        return f"`launch fetch {handle.run.id}` brings the outputs here."
    lines_by_step: dict[str, list[str]] = defaultdict(list)
    for task in map(handle.run.tasks.__getitem__, outputs):
        if (name := handle.display(task).artifact) and (path := _artifact(outputs[task.id], name)):
            lines_by_step[task.step].append(f"{name.capitalize()} from {printable(task.label)}: {path}")
    return "\n".join(next(reversed(lines_by_step.values()), []))


def _artifact(output: Path, name: str) -> Path | None:
    return output / name if (output / name).exists() else min(output.glob(f"{glob.escape(name)}.*"), default=None)


def print_warnings(tasks: Iterable[tuple[Task, TaskStatus]]) -> None:
    """Each distinct warning once, so that a sweep's tasks do not repeat it."""
    ids_by_warning: dict[str, list[str]] = defaultdict(list)
    for task, status in tasks:
        for warning in status.warnings:
            ids_by_warning[warning].append(task.id)
    for warning, ids in list(ids_by_warning.items())[:_MOST_WARNINGS_SHOWN]:
        notify(f"warning: {', '.join(ids) if len(ids) <= 3 else f'{ids[0]} and {len(ids) - 1} more'}: {warning}")
    if (more := len(ids_by_warning) - _MOST_WARNINGS_SHOWN) > 0:
        notify(f"warning: there are {more} more warnings. `launch status --json` has them all.")


def _explain_trouble(handle: RunHandle) -> None:
    print_warnings(handle.tasks())
    if problem := notification_problem(handle.run):
        notify(f"warning: {problem}")
    differing = (plans for task_id in handle.statuses if (plans := differing_plans(handle, task_id)))
    for submitted, actual in dict.fromkeys((str(first.target), str(second.target)) for first, second in differing):
        if submitted != actual:
            notify(f"note: planned for {submitted}, and again for {actual}, which the job got.")
    run, failed = handle.run, [(task, status) for task, status in handle.tasks() if status.state == State.FAILED]
    handle.backend.fetch_logs(run, [task.id for task, _ in failed[:_MOST_FAILURES_SHOWN]])
    for task, status in failed[:_MOST_FAILURES_SHOWN]:
        say("\n" + printable(f"{task.label} failed: {status.detail}"))
        for line in tail(run.log(task.id), _LAST_LINES):
            notify(f"  | {shorten(hide(line), _LONGEST_LINE)}")
        if status.diagnosis:
            say(f"  Cause: {status.diagnosis.why}\n  Fix: {status.diagnosis.fix}")
        if run.log(task.id).exists():
            say(f"  Log: {run.log(task.id)}")
    if len(failed) > _MOST_FAILURES_SHOWN:
        say(f"\n{len(failed) - _MOST_FAILURES_SHOWN} more failed. `launch logs {run.id} TASK` shows each log.")
    if handle.state == State.CANCELLED and is_spent(run.record.max_cost, handle.statuses.values()):
        say(f"\nThe run reached its --max-cost. `launch resume {run.id} --max-cost AMOUNT` goes on from there.\n")
    elif handle.state in (State.FAILED, State.CANCELLED):
        say(f"\nFinished tasks are kept. `launch resume {run.id}` runs the rest.\n")
