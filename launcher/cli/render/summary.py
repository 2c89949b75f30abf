"""What `run`, `status`, `resume` and `cancel` print about a run."""

import time
from collections import defaultdict

import click

from ...base.logs import tail
from ...base.typed import unstructure
from ...control.handle import RunHandle
from ...protocol import Progress
from ...rules.plan import Plan
from ...store.costs import is_spent, money, total_cost
from ...store.records import State, TaskStatus
from .plan import plan_document
from .text import clock, describe_task, notify, print_json, printable, say, show, table

_LAST_LINES = 15
_MOST_FAILURES_SHOWN = 5
# A task with more metrics than this has them in a table of results.
_MOST_INLINE_METRICS = 3


def describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return ""
    count = f" {progress.done}/{progress.total}" if progress.total else ""
    left = f", {clock(progress.ends - time.time())} left" if progress.ends else ""
    return printable(f"{progress.label}{count}{left}")


def elapsed(status: TaskStatus) -> str:
    ended = time.time() if status.state == State.RUNNING else status.finished
    return "" if status.started is None or ended is None else clock(ended - status.started)


def print_summary(handle: RunHandle, *, as_json: bool) -> None:
    _explain_trouble(handle)
    if as_json:
        run = {"run": handle.run.id, "name": handle.run.record.name, "state": handle.state}
        print_json(run | {"cost": total_cost(handle.statuses.values()), "tasks": _task_documents(handle)})
    else:
        click.echo(
            "\n\n".join(
                filter(None, [_heading(handle), _task_table(handle), *_result_tables(handle), _artifacts(handle)])
            )
        )


def _task_documents(handle: RunHandle) -> list[dict[str, object]]:
    run = handle.run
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
            "progress": unstructure(handle.progress(task_id)),
            "target": status.plan and str(status.plan.target),
            "cpu_fallback": bool(status.plan and status.plan.target.cpu_fallback),
            "rewrites": status.plan.rewrites if status.plan else {},
            "plans": (plans := _differing_plans(handle, task_id))
            and {"submitted": plan_document(plans[0]), "actual": plan_document(plans[1])},
        }
        for task_id, status in handle.statuses.items()
    ]


def _differing_plans(handle: RunHandle, task_id: str) -> tuple[Plan, Plan] | None:
    """The submitter's plan and the worker's, if the worker found another card or environment than was planned for."""
    submitted, actual = handle.run.submitted_plan(task_id), handle.statuses[task_id].plan
    if submitted is None or actual is None:
        return None
    planned, got = ((str(plan.target), plan.env, plan.rewrites) for plan in (submitted, actual))
    return None if planned == got else (submitted, actual)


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
        metrics = " ".join(f"{name}={show(value)}" for name, value in status.metrics.items())
        if status.diagnosis:
            return f"{status.diagnosis.why} {status.diagnosis.fix}"
        return metrics or status.detail or describe_progress(handle.progress(task_id))

    rows = (
        (
            printable(handle.run.tasks[task_id].label),
            status.state,
            status.cause,
            elapsed(status),
            result(task_id, status),
        )
        for task_id, status in handle.statuses.items()
    )
    return table(("task", "state", "cause", "time", "result"), rows)


def _result_tables(handle: RunHandle) -> list[str]:
    rows_by_metrics = defaultdict(list)
    for task_id, status in handle.statuses.items():
        if len(status.metrics) > _MOST_INLINE_METRICS:
            rows_by_metrics[tuple(status.metrics)].append(
                (printable(handle.run.tasks[task_id].label), *status.metrics.values())
            )
    return [table(("task", *names), rows) for names, rows in rows_by_metrics.items()]


def _artifacts(handle: RunHandle) -> str:
    """Where to find what the job was run for: the artifacts of the last step that leaves any."""
    outputs = handle.outputs()
    if not handle.backend.shares_files and not all(output.is_dir() for output in outputs.values()):
        return f"`launch fetch {handle.run.id}` brings the outputs here."
    lines_by_step: dict[str, list[str]] = defaultdict(list)
    for task in map(handle.run.tasks.__getitem__, outputs):
        if (name := handle.display(task).artifact) and (path := outputs[task.id] / name).exists():
            lines_by_step[task.step].append(f"{name.capitalize()} from {printable(task.label)}: {path}")
    return "\n".join(next(reversed(lines_by_step.values()), []))


def _explain_trouble(handle: RunHandle) -> None:
    for task_id, status in handle.statuses.items():
        for warning in status.warnings:
            notify(f"warning: {task_id}: {warning}")
    differing = (plans for task_id in handle.statuses if (plans := _differing_plans(handle, task_id)))
    for submitted, actual in dict.fromkeys((str(first.target), str(second.target)) for first, second in differing):
        if submitted != actual:
            notify(f"note: planned for {submitted}, and again for {actual}, which the job got.")
    failed = [task_id for task_id, status in handle.statuses.items() if status.state == State.FAILED]
    handle.backend.fetch_logs(handle.run, failed[:_MOST_FAILURES_SHOWN])
    for task_id in failed[:_MOST_FAILURES_SHOWN]:
        log = handle.run.log(task_id)
        say(f"\n{printable(handle.run.tasks[task_id].label)} failed: {printable(str(handle.statuses[task_id].detail))}")
        for line in tail(log, _LAST_LINES):
            say(f"  | {printable(line)}")
        if known := handle.statuses[task_id].diagnosis:
            say(f"  Cause: {known.why}\n  Fix: {known.fix}")
        if log.exists():
            say(f"  Log: {log}")
    if len(failed) > _MOST_FAILURES_SHOWN:
        say(f"\n{len(failed) - _MOST_FAILURES_SHOWN} more failed. `launch logs {handle.run.id} TASK` shows each log.")
    if handle.state == State.CANCELLED and is_spent(handle.run.record.max_cost, handle.statuses.values()):
        say(
            f"\nThe run reached its --max-cost. `launch resume {handle.run.id} --max-cost AMOUNT` goes on from there.\n"
        )
    elif handle.state in (State.FAILED, State.CANCELLED):
        say(f"\nFinished tasks are kept. `launch resume {handle.run.id}` runs the rest.\n")
