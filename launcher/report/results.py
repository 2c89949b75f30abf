"""A run's results as tables, and the differences between two runs."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ..base.phases import in_order
from ..base.text import shorten
from ..base.typed import unstructure
from ..lane import Display
from ..protocol import METRICS_FILE
from ..spec.schema import Task
from ..spec.tree import flatten
from ..store.records import TaskStatus
from ..store.runs import Run

_HEADINGS = {
    "seconds": "time (s)",
    "device_mib": "device peak (MiB)",
    "host_mib": "host peak (MiB)",
    "gpu_busy": "card busy (%)",
}
# In the tables for people.
_MOST_METRICS_SHOWN = 30
_LONGEST_CELL = 120
_LONGEST_DETAIL = 1000
# In the table for programs, for all tasks together.
_MOST_METRIC_COLUMNS = 2000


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
        "gpu_busy": status.gpu_busy,
    }


def task_table(results: Results) -> Table:
    """For people: each task's state, card, time, memory and cost. A column with nothing in it is left out."""
    rows = [
        _usage(task, status)
        | {"task": task.label, "gpu_busy": _percent(status.gpu_busy), "detail": _detail(status) or None}
        for task, status in results.tasks
    ]
    columns = [name for name in rows[0] if name != "step" and any(row[name] is not None for row in rows)]
    return Table([_HEADINGS.get(name, name) for name in columns], [[row[name] for name in columns] for row in rows])


def _percent(share: float | None) -> int | None:
    return None if share is None else round(100 * share)


def phase_tables(tasks: Sequence[tuple[Task, TaskStatus]]) -> list[Table]:
    """For people: each lane's seconds by phase. There is no table if no task has any."""
    names = in_order(name for _, status in tasks for name in status.phases)
    rows = [
        [task.label, *(round(status.phases.get(name, 0.0), 1) for name in names)]
        for task, status in tasks
        if status.phases
    ]
    return [Table(["task", *(f"{name} (s)" for name in names)], rows)] if rows else []


def _phase_columns(status: TaskStatus) -> dict[str, float]:
    return {f"phases.{name}": seconds for name, seconds in status.phases.items()}


def _detail(status: TaskStatus) -> str:
    return shorten(status.detail or " ".join(status.warnings), _LONGEST_DETAIL)


def brief_metrics(status: TaskStatus) -> list[tuple[str, object]]:
    """For people: the first metrics by name, each short enough for a table."""
    first = islice(status.metrics.items(), _MOST_METRICS_SHOWN)
    return [(shorten(name, _LONGEST_CELL), _brief(value)) for name, value in first]


def _brief(value: object) -> object:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return shorten(text, _LONGEST_CELL) if isinstance(value, list | dict) or len(text) > _LONGEST_CELL else value


def brevity_note(run: Run, tasks: Iterable[tuple[Task, TaskStatus]]) -> str | None:
    """Says where the whole metrics are, if tables shorten any and the task's own warning does not say it already."""
    paths = [
        path
        for _, status in tasks
        if _is_shortened(status)
        and (path := f"{run.output(status)}/{METRICS_FILE}")
        and not any(f"{status.output}/{METRICS_FILE}" in warning for warning in status.warnings)
    ]
    others = f", and likewise for {len(paths) - 1} more tasks" if paths[1:] else ""
    return f"the tables shorten long metrics. See {paths[0]}{others}." if paths else None


def _is_shortened(status: TaskStatus) -> bool:
    texts = (str(part) for pair in brief_metrics(status) for part in pair)
    is_cut = any(len(text) == _LONGEST_CELL and text.endswith("...") for text in texts)
    return is_cut or len(status.metrics) > _MOST_METRICS_SHOWN


def metric_tables(tasks: Iterable[tuple[Task, TaskStatus]]) -> list[Table]:
    """For people. Tasks whose metrics have the same names share a table."""
    rows_by_names: dict[tuple[str, ...], list[list[object]]] = {}
    for task, status in tasks:
        if metrics := brief_metrics(status):
            names, values = zip(*metrics, strict=True)
            rows_by_names.setdefault(names, []).append([task.label, *values])
    return [Table(["task", *names], rows) for names, rows in rows_by_names.items()]


def flat_table(results: Results, notify: Callable[[str], None]) -> Table:
    """For programs: a row for each task, with its sweep values and its metrics as further columns."""
    own = [_usage(task, status) | _phase_columns(status) | task.point for task, status in results.tasks]
    names = dict.fromkeys(name for _, status in results.tasks for name in status.metrics)
    column_of = _metric_columns(list(names)[:_MOST_METRIC_COLUMNS], {name for row in own for name in row})
    if len(column_of) < len(names):
        first = next(status for _, status in results.tasks if not status.metrics.keys() <= column_of.keys())
        notify(
            f"note: only the first {len(column_of)} of {len(names)} metrics have columns. "
            f"See {results.run.output(first)}/{METRICS_FILE}, and likewise for later tasks."
        )
    rows = [
        row | {column_of[name]: value for name, value in status.metrics.items() if name in column_of}
        for row, (_, status) in zip(own, results.tasks, strict=True)
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Table(columns, [[row.get(name) for name in columns] for row in rows])


def _metric_columns(names: Sequence[str], own_columns: set[str]) -> dict[str, str]:
    """By metric, its column. That is its name, with `metrics.` in front if another column has that name."""
    column_of, taken = {}, own_columns | set(names)
    for name in names:
        column = name
        while name in own_columns and column in taken:
            column = f"metrics.{column}"
        column_of[name] = column
        taken.add(column)
    return column_of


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


def brief_differences(differences: Table) -> Table:
    """For people: each task's first differences in metrics, and how many more there are."""
    rows: list[Sequence[object]] = []
    counts = Counter[object]()
    for task_id, key, *values in differences.rows:
        if not str(key).startswith("metrics."):
            rows.append((task_id, key, *values))
            continue
        counts[task_id] += 1
        if counts[task_id] <= _MOST_METRICS_SHOWN:
            rows.append((task_id, *map(_brief, (key, *values))))
        elif counts[task_id] == _MOST_METRICS_SHOWN + 1:
            rows.append((task_id, "more metrics differ, which --csv lists", None, None))
    return Table(differences.header, rows)
