"""Tasks as one flat table, for a spreadsheet or a data frame."""

import json
import math
from collections.abc import Callable, Sequence

from ..protocol import METRICS_FILE
from ..spec.tree import flatten
from .comparison import Comparison
from .results import Table, usage

# For all tasks together.
_MOST_METRIC_COLUMNS = 2000
# How a status holds the numbers that strict JSON lacks.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
# polars takes a column's type from this many rows, and fails on a later value if it saw only nulls.
_ROWS_THAT_SET_A_TYPE = 100

type Cell = str | int | float | bool | None


def flat_table(comparison: Comparison, notify: Callable[[str], None], *, for_frames: bool = False) -> Table:
    """A row for each task, with its sweep values and its metrics as further columns.

    `for_frames` adds the run and the output, and gives nested metrics columns of their own.
    """
    entries, own, timings = comparison.entries, [], []
    for entry in entries:
        run, status = entry.results.run, entry.status
        row = ({"run": run.id} if comparison.runs[1:] or for_frames else {}) | usage(entry.task, status)
        row |= {"output": status.output and str(run.output(status))} if for_frames else {}
        own.append(row | entry.point)
        busy = {} if status.gpu_busy is None else {"gpu_busy": status.gpu_busy}
        timings.append(busy | {f"phases.{name}": seconds for name, seconds in status.phases.items()})
    metrics = [flatten(entry.status.metrics) if for_frames else entry.status.metrics for entry in entries]
    names = dict.fromkeys(name for each in metrics for name in each)
    column_of = _metric_columns(list(names)[:_MOST_METRIC_COLUMNS], {name for row in own + timings for name in row})
    if len(column_of) < len(names):
        first = next(entry for entry, each in zip(entries, metrics, strict=True) if each.keys() - column_of.keys())
        notify(
            f"note: only the first {len(column_of)} of {len(names)} metrics have columns. "
            f"See {first.results.run.output(first.status)}/{METRICS_FILE}, and likewise for later tasks."
        )
    rows = [
        row | {column_of[name]: value for name, value in each.items() if name in column_of}
        for row, each in zip(own, metrics, strict=True)
    ]
    # The timings come last, so that a program which counts the columns finds the metrics where they have always been.
    columns = list(dict.fromkeys(name for row in rows + timings for name in row))
    return Table(columns, [list(map((row | timing).get, columns)) for row, timing in zip(rows, timings, strict=True)])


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


def typed_rows(table: Table) -> list[dict[str, Cell]]:
    """A dict for each row, with one type in each column."""
    columns = map(_of_one_type, zip(*table.rows, strict=True))
    return [dict(zip(table.header, row, strict=True)) for row in zip(*columns, strict=True)]


def _of_one_type(column: Sequence[object]) -> list[Cell]:
    kinds = {float if value in _NOT_FINITE else type(value) for value in column if value is not None}
    cells: list[Cell]
    filler: Cell
    if kinds in ({bool}, {int}) and any(value is not None for value in column[:_ROWS_THAT_SET_A_TYPE]):
        return [value if isinstance(value, int) else None for value in column]
    if kinds <= {int, float, bool}:
        cells, filler = [None if value is None else _as_float(value) for value in column], math.nan
    else:
        cells, filler = [value if isinstance(value, str | None) else json.dumps(value) for value in column], ""
    is_typeless = kinds and all(cell is None for cell in cells[:_ROWS_THAT_SET_A_TYPE])
    return [filler if is_typeless and cell is None else cell for cell in cells]


def _as_float(value: object) -> float:
    return float(value) if isinstance(value, int | float | str) else math.nan
