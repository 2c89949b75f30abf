"""Reading the curves that a task has logged in `curves.jsonl`."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import TypeGuard

from ..protocol import CURVES_FILE
from ..store.records import TaskStatus
from ..store.runs import Run

_MOST_POINTS = 400

type Points = list[tuple[float, float]]


def is_number(value: object) -> TypeGuard[float]:
    """Whether it can be plotted, which rules out booleans, NaN and the infinities."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def read_curves(run: Run, task_id: str, status: TaskStatus) -> dict[str, Points]:
    """By name, also of an unfinished task. If a step was logged again after a checkpoint, the last counts."""
    folders = [run.output(status), run.home.cache / f"{status.key}.partial", run.task_folder(task_id) / "partial"]
    path = next((folder / CURVES_FILE for folder in folders if folder and (folder / CURVES_FILE).is_file()), None)
    values_by_name: dict[str, dict[float, float]] = {}
    for step, name, value in _logged_values(path) if path else ():
        values_by_name.setdefault(name, {})[step] = value
    return {name: _thinned(sorted(values.items())) for name, values in values_by_name.items()}


def _logged_values(path: Path) -> Iterator[tuple[float, str, float]]:
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, AttributeError, KeyError, TypeError):
                values = json.loads(line)
                if is_number(step := values.pop("step")):
                    yield from ((step, name, value) for name, value in values.items() if is_number(value))


def _thinned(points: Points) -> Points:
    """Replaces neighbouring points by their mean, so that a long run does not make a large page."""
    groups = batched(points, math.ceil(len(points) / _MOST_POINTS))
    return [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]
