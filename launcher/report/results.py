"""A run's results as tables for people."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ..base.frozen import frozen
from ..base.phases import in_order
from ..base.text import shorten
from ..lane import Display
from ..protocol import METRICS_FILE
from ..spec.schema import Task
from ..store.records import TaskStatus
from ..store.runs import Run, overall_state

_HEADINGS = {
    "seconds": "time (s)",
    "device_mib": "device peak (MiB)",
    "host_mib": "host peak (MiB)",
    "gpu_busy": "card busy (%)",
}
MOST_METRICS_SHOWN = 30
_LONGEST_CELL = 120
_LONGEST_DETAIL = 1000


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@frozen
class Results:
    run: Run
    tasks: Sequence[tuple[Task, TaskStatus]]
    display: Callable[[Task], Display]


def usage(task: Task, status: TaskStatus) -> dict[str, object]:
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
        usage(task, status)
        | {"task": task.label, "gpu_busy": _percent(status.gpu_busy), "detail": _detail(status) or None}
        for task, status in results.tasks
    ]
    columns = [name for name in rows[0] if name != "step" and any(row[name] is not None for row in rows)]
    return Table([_HEADINGS.get(name, name) for name in columns], [[row[name] for name in columns] for row in rows])


def run_table(runs: Sequence[Results]) -> Table:
    """For people: a row for each run."""

    def row(results: Results) -> list[object]:
        record, statuses = results.run.record, [status for _, status in results.tasks]
        commit = record.submitted.commit and record.submitted.commit[:8] + " with changes" * bool(record.submitted.diff)
        overrides = shorten(" ".join(record.submitted.overrides), _LONGEST_CELL)
        return [results.run.id, record.name, overall_state(statuses).value, len(statuses), commit, overrides]

    return Table(("run", "name", "state", "tasks", "commit", "overrides"), list(map(row, runs)))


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


def _detail(status: TaskStatus) -> str:
    return shorten(status.detail or " ".join(status.warnings), _LONGEST_DETAIL)


def brief_metrics(status: TaskStatus) -> list[tuple[str, object]]:
    """For people: the first metrics by name, each short enough for a table."""
    first = islice(status.metrics.items(), MOST_METRICS_SHOWN)
    return [(shorten(name, _LONGEST_CELL), brief_value(value)) for name, value in first]


def brief_value(value: object) -> object:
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
    return is_cut or len(status.metrics) > MOST_METRICS_SHOWN


def metric_tables(tasks: Iterable[tuple[Task, TaskStatus]]) -> list[Table]:
    """For people. Tasks whose metrics have the same names share a table."""
    rows_by_names: dict[tuple[str, ...], list[list[object]]] = {}
    for task, status in tasks:
        if metrics := brief_metrics(status):
            names, values = zip(*metrics, strict=True)
            rows_by_names.setdefault(names, []).append([task.label, *values])
    return [Table(["task", *names], rows) for names, rows in rows_by_names.items()]
