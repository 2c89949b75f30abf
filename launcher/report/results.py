"""A run's facts as rows, and the differences between two runs."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..base.typed import unstructure
from ..protocol import CURVES_FILE
from ..spec.schema import Task
from ..spec.tree import flatten
from ..store.records import TaskStatus
from ..store.runs import Run

_MOST_POINTS = 400
_HEADINGS = {"seconds": "time (s)", "device_mib": "device peak (MiB)", "host_mib": "host peak (MiB)"}

type Curve = list[tuple[float, float]]
# A header and rows.
type Table = tuple[list[str], list[list[Any]]]


@dataclass(frozen=True)
class Results:
    run: Run
    statuses: Mapping[str, TaskStatus]

    def tasks(self) -> Iterator[tuple[Task, TaskStatus]]:
        return ((self.run.tasks[task_id], status) for task_id, status in self.statuses.items())


class Difference(NamedTuple):
    task: str
    key: str
    first: Any
    second: Any


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def row(task: Task, status: TaskStatus) -> dict[str, Any]:
    """A cached task took no time in this run."""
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
    found = [
        row(task, status) | {"task": task.label, "detail": status.detail or " ".join(status.warnings) or None}
        for task, status in results.tasks()
    ]
    columns = [name for name in found[0] if name != "step" and any(each[name] is not None for each in found)]
    return [_HEADINGS.get(name, name) for name in columns], [[each[name] for name in columns] for each in found]


def metric_tables(results: Results) -> list[Table]:
    """One for each set of names."""
    by_names: dict[tuple[str, ...], list[list[Any]]] = {}
    for task, status in results.tasks():
        if status.metrics:
            by_names.setdefault(tuple(status.metrics), []).append([task.label, *status.metrics.values()])
    return [(["task", *names], rows) for names, rows in by_names.items()]


def rows(results: Results) -> list[dict[str, Any]]:
    """With the sweep's values and the metrics. Every row has every column."""
    found = [
        (own := row(task, status) | task.point)
        | {f"metrics.{name}" if name in own else name: value for name, value in status.metrics.items()}
        for task, status in results.tasks()
    ]
    columns = dict.fromkeys(name for each in found for name in each)
    return [columns | each for each in found]


def curves(run: Run, task_id: str, status: TaskStatus) -> dict[str, Curve]:
    """Also of a task that is unfinished. A step that was done again, after a checkpoint, counts as it was last."""
    folders = [run.output(status), run.home.cache / f"{status.key}.partial", run.task_folder(task_id) / "partial"]
    path = next((folder / CURVES_FILE for folder in folders if folder and (folder / CURVES_FILE).is_file()), None)
    points: dict[str, dict[float, float]] = {}
    for step, name, value in _points(path) if path else ():
        points.setdefault(name, {})[step] = value
    return {name: _thinned(sorted(values.items())) for name, values in points.items()}


def _points(path: Path) -> Iterator[tuple[float, str, float]]:
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, AttributeError, KeyError, TypeError):
                values = json.loads(line)
                if is_number(step := values.pop("step")):
                    yield from ((step, name, value) for name, value in values.items() if is_number(value))


def _thinned(curve: Curve) -> Curve:
    width = math.ceil(len(curve) / _MOST_POINTS)
    parts = (curve[start : start + width] for start in range(0, len(curve), width))
    return [(part[-1][0], sum(value for _, value in part) / len(part)) for part in parts]


def _facts(task: Task, status: TaskStatus) -> dict[str, Any]:
    options, plan = unstructure(task.options), status.plan
    given = {"lane": task.lane, "command": list(task.command) or None, "with": task.settings}
    planned = plan and {"card": str(plan.target), "env": plan.env, "rewrites": plan.rewrites, "python": plan.python}
    ended = {"state": "done" if status.state.is_done else status.state.value, "metrics": status.metrics}
    return flatten(given | {name: options[name] for name in ("resources", "env", "retry")} | (planned or {}) | ended)


def differences(first: Results, second: Results) -> list[Difference]:
    """Of settings, environment and results. Tasks are paired by their ids."""

    def facts(results: Results) -> dict[str, dict[str, Any]]:
        record = results.run.record
        whole = {"spec": record.spec, "backend": record.backend, "site": record.site, "versions": record.versions}
        return {"(run)": flatten(whole), **{task.id: _facts(task, status) for task, status in results.tasks()}}

    one, other = facts(first), facts(second)
    found = []
    for task_id in one | other:
        if task_id not in one or task_id not in other:
            found.append(Difference(task_id, "exists", task_id in one, task_id in other))
            continue
        pairs = ((key, one[task_id].get(key), other[task_id].get(key)) for key in one[task_id] | other[task_id])
        found += [Difference(task_id, *pair) for pair in pairs if pair[1] != pair[2]]
    return found
