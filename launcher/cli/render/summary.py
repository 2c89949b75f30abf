"""What `run`, `status`, `resume` and `cancel` print about a run."""

import time
from collections import defaultdict
from typing import Any

import click

from ...base.logs import tail
from ...base.typed import unstructure
from ...control.handle import RunView
from ...protocol import Progress
from ...spec.schema import Task
from ...store.costs import is_spent, total_cost
from ...store.records import State, TaskStatus
from .changes import plan_document
from .text import clock, label, money, print_json, printable, say, show, table

_LAST_LINES = 15
_MOST_FAILURES_SHOWN = 5
# A task with more metrics than this has them in a table of results.
_MOST_INLINE_METRICS = 3


def describe_task(task: Task) -> dict[str, Any]:
    shard = "merge" if task.merges else task.shard and task.shard.index
    return {"id": task.id, "step": task.step, "point": task.point, "shard": shard}


def describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return ""
    count = f" {progress.done}/{progress.total}" if progress.total else ""
    left = f", {clock(progress.ends - time.time())} left" if progress.ends else ""
    return printable(f"{progress.label}{count}{left}")


def elapsed(status: TaskStatus) -> str:
    ended = time.time() if status.state == State.RUNNING else status.finished
    return "" if status.started is None or ended is None else clock(ended - status.started)


def report(view: RunView, *, as_json: bool) -> None:
    _explain_trouble(view)
    if as_json:
        run = {"run": view.run.id, "name": view.run.record.name, "state": view.state}
        print_json(run | {"cost": total_cost(view.statuses.values()), "tasks": _task_documents(view)})
    else:
        click.echo("\n\n".join(filter(None, [_heading(view), _task_table(view), *_result_tables(view), _models(view)])))


def _task_documents(view: RunView) -> list[dict[str, Any]]:
    run = view.run
    return [
        describe_task(run.tasks[task_id])
        | {
            "state": status.state,
            "cause": status.cause,
            "detail": status.detail,
            "diagnosis": unstructure(status.diagnosis),
            "attempts": status.attempts,
            "output": status.output and str(run.output(status)),
            "metrics": status.metrics,
            "warnings": status.warnings,
            "log": str(run.log(task_id)) if run.log(task_id).exists() else None,
            "started": status.started,
            "finished": status.finished,
            "seconds": status.seconds,
            "cost": status.cost,
            "host_mib": status.host_mib,
            "device_mib": status.device_mib,
            "progress": unstructure(view.progress(task_id)),
            "target": status.plan and str(status.plan.target),
            "cpu_fallback": bool(status.plan and status.plan.target.cpu_fallback),
            "rewrites": status.plan.rewrites if status.plan else {},
            "plans": _both_plans(view, task_id),
        }
        for task_id, status in view.statuses.items()
    ]


def _both_plans(view: RunView, task_id: str) -> dict[str, Any] | None:
    """None unless the worker found something else than the submitter had planned for."""
    plans = {"submitted": view.run.submitted_plan(task_id), "actual": view.statuses[task_id].plan}
    outcomes = [(str(plan.target), plan.env, plan.rewrites) for plan in plans.values() if plan]
    if len(outcomes) < 2 or outcomes[0] == outcomes[1]:
        return None
    return {name: plan_document(plan) for name, plan in plans.items() if plan}


def _heading(view: RunView) -> str:
    plans = [status.plan for status in view.statuses.values() if status.plan]
    targets = dict.fromkeys(str(plan.target) for plan in plans if plan.target.on_gpu or plan.target.cpu_fallback)
    where = f" on {'; '.join(targets)}" if targets else ""
    cost = f", at a cost of {spent}" if (spent := money(total_cost(view.statuses.values()))) else ""
    return printable(f"Run {view.run.id} ({view.run.record.name}){where}: {view.state}{cost}")


def _task_table(view: RunView) -> str:
    def result(task_id: str, status: TaskStatus) -> str:
        if len(status.metrics) > _MOST_INLINE_METRICS:
            return ""
        metrics = " ".join(f"{name}={show(value)}" for name, value in status.metrics.items())
        if status.diagnosis:
            return f"{status.diagnosis.why} {status.diagnosis.fix}"
        return metrics or status.detail or describe_progress(view.progress(task_id))

    rows = (
        (label(view.run.tasks[task_id]), status.state, status.cause, elapsed(status), result(task_id, status))
        for task_id, status in view.statuses.items()
    )
    return table(("task", "state", "cause", "time", "result"), rows)


def _result_tables(view: RunView) -> list[str]:
    rows_by_metrics = defaultdict(list)
    for task_id, status in view.statuses.items():
        if len(status.metrics) > _MOST_INLINE_METRICS:
            rows_by_metrics[tuple(status.metrics)].append((label(view.run.tasks[task_id]), *status.metrics.values()))
    return [table(("task", *names), rows) for names, rows in rows_by_metrics.items()]


def _models(view: RunView) -> str:
    """The models of the last step that leaves any, which is what a pipeline is run for."""
    tasks = view.run.tasks
    outputs = {task_id: output for task_id, status in view.statuses.items() if (output := view.run.output(status))}
    models = {task_id: output / "model" for task_id, output in outputs.items() if (output / "model").is_dir()}
    if not all(output.is_dir() for output in outputs.values()) and not view.backend.shares_files:
        return f"`launch fetch {view.run.id}` brings the outputs here."
    last_step = next((tasks[task_id].step for task_id in reversed(models)), None)
    return "\n".join(
        f"Model from {label(tasks[task_id])}: {path}"
        for task_id, path in models.items()
        if tasks[task_id].step == last_step
    )


def _explain_trouble(view: RunView) -> None:
    for task_id, status in view.statuses.items():
        for warning in status.warnings:
            say(printable(f"warning: {task_id}: {warning}"))
    differing = (plans for task_id in view.statuses if (plans := _both_plans(view, task_id)))
    for submitted, actual in dict.fromkeys(
        (each["submitted"]["target"], each["actual"]["target"]) for each in differing
    ):
        if submitted != actual:
            say(printable(f"note: planned for {submitted}, and again for {actual}, which the job got."))
    failed = [task_id for task_id, status in view.statuses.items() if status.state == State.FAILED]
    view.backend.fetch_logs(view.run, failed[:_MOST_FAILURES_SHOWN])
    for task_id in failed[:_MOST_FAILURES_SHOWN]:
        log = view.run.log(task_id)
        say(f"\n{label(view.run.tasks[task_id])} failed: {printable(str(view.statuses[task_id].detail))}")
        for line in tail(log, _LAST_LINES):
            say(f"  | {printable(line)}")
        if known := view.statuses[task_id].diagnosis:
            say(f"  Cause: {known.why}\n  Fix: {known.fix}")
        if log.exists():
            say(f"  Log: {log}")
    if len(failed) > _MOST_FAILURES_SHOWN:
        say(f"\n{len(failed) - _MOST_FAILURES_SHOWN} more failed. `launch logs {view.run.id} TASK` shows each log.")
    if view.state == State.CANCELLED and is_spent(view.run.record.max_cost, view.statuses.values()):
        say(f"\nThe run reached its --max-cost. `launch resume {view.run.id} --max-cost AMOUNT` goes on from there.\n")
    elif view.state in (State.FAILED, State.CANCELLED):
        say(f"\nFinished tasks are kept. `launch resume {view.run.id}` runs the rest.\n")
