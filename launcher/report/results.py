"""A run's results as tables, and the differences between two runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.typed import unstructure
from ..lane import Display
from ..spec.schema import Task
from ..spec.tree import flatten
from ..store.records import TaskStatus
from ..store.runs import Run

_HEADINGS = {"seconds": "time (s)", "device_mib": "device peak (MiB)", "host_mib": "host peak (MiB)"}


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Results:
    run: Run
    tasks: Sequence[tuple[Task, TaskStatus]]
    display: Callable[[Task], Display]


def _usage(task: Task, status: TaskStatus) -> dict[str, object]:
    """A cached task took no time in this run, so it has none."""
    return {
        "task": task.id,
        "step": task.step,
        "state": status.state.value,
        "card": status.plan and str(status.plan.target),
        "seconds": status.seconds or (status.started and status.finished and status.finished - status.started),
        "device_mib": status.device_mib,
        "host_mib": status.host_mib,
        "cost": status.cost,
    }


def task_table(results: Results) -> Table:
    """For people: each task's state, card, time, memory and cost. A column with nothing in it is left out."""
    rows = [
        _usage(task, status) | {"task": task.label, "detail": status.detail or " ".join(status.warnings) or None}
        for task, status in results.tasks
    ]
    columns = [name for name in rows[0] if name != "step" and any(row[name] is not None for row in rows)]
    return Table([_HEADINGS.get(name, name) for name in columns], [[row[name] for name in columns] for row in rows])


def metric_tables(tasks: Iterable[tuple[Task, TaskStatus]]) -> list[Table]:
    """Tasks whose metrics have the same names share a table."""
    rows_by_names: dict[tuple[str, ...], list[list[object]]] = {}
    for task, status in tasks:
        if status.metrics:
            rows_by_names.setdefault(tuple(status.metrics), []).append([task.label, *status.metrics.values()])
    return [Table(["task", *names], rows) for names, rows in rows_by_names.items()]


def flat_table(results: Results) -> Table:
    """For programs: a row for each task, with its sweep values and its metrics as further columns."""
    rows = [
        (row := _usage(task, status) | task.point)
        | {f"metrics.{name}" if name in row else name: value for name, value in status.metrics.items()}
        for task, status in results.tasks
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Table(columns, [[row.get(name) for name in columns] for row in rows])


def _task_facts(task: Task, status: TaskStatus) -> Mapping[str, object]:
    options, plan = unstructure(task.options), status.plan
    written = {"lane": task.lane, "command": list(task.command) or None, "with": task.settings}
    planned = plan and {"card": str(plan.target), "env": plan.env, "rewrites": plan.rewrites, "python": plan.python}
    ended = {"state": "done" if status.state.is_done else status.state.value, "metrics": status.metrics}
    return flatten(written | {name: options[name] for name in ("resources", "env", "retry")} | (planned or {}) | ended)


def _facts(results: Results) -> dict[str, Mapping[str, object]]:
    """By task id, and for "(run)", all that two runs are compared by."""
    record = results.run.record
    whole = {"spec": record.spec, "backend": record.backend, "site": record.site, "versions": record.versions}
    return {"(run)": flatten(whole), **{task.id: _task_facts(task, status) for task, status in results.tasks}}


def difference_table(first: Results, second: Results) -> Table:
    """What differs in settings, environment and results. Tasks are paired by their ids."""
    one, other = _facts(first), _facts(second)
    rows: list[Sequence[object]] = []
    for task_id in one | other:
        if task_id not in one or task_id not in other:
            rows.append((task_id, "exists", task_id in one, task_id in other))
            continue
        values = ((key, one[task_id].get(key), other[task_id].get(key)) for key in {**one[task_id], **other[task_id]})
        rows += [(task_id, key, left, right) for key, left, right in values if left != right]
    return Table(("task", "key", first.run.id, second.run.id), rows)
