"""The tables that lanes write as JSON files for the report, such as each matrix's size or a model's answers."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..base.files import open_regular
from ..base.text import shorten, storable
from ..lane import Listing
from ..store.metrics import is_number
from .comparison import Comparison
from .results import Table

_MOST_TASKS = 12
_MOST_ROWS = 500
_LONGEST_CELL = 2000


def listing_tables(comparison: Comparison) -> tuple[dict[str, dict[str, Table]], list[str]]:
    """The tables by their title and then by their task, and notes on what they leave out."""
    files: dict[Listing, dict[str, Path]] = defaultdict(dict)
    for entry in comparison.distinct:
        if output := entry.results.run.output(entry.status):
            for listing in entry.results.display(entry.task).listings:
                if (path := output / listing.file).exists():
                    files[listing][comparison.label(entry)] = path
    tables: dict[str, dict[str, Table]] = defaultdict(dict)
    notes = []
    for listing, paths in files.items():
        if len(paths) > _MOST_TASKS:
            notes.append(f"{listing.file} is shown for only {_MOST_TASKS} of {len(paths)} tasks.")
        for label, path in list(paths.items())[:_MOST_TASKS]:
            try:
                rows = _read_rows(path, listing.largest_first)
            except (OSError, ValueError) as error:
                notes.append(f"{path} is left out: {error}.")
                continue
            if len(rows) > _MOST_ROWS:
                notes.append(f"only {_MOST_ROWS} of the {len(rows)} rows of {path} are shown.")
            tables[listing.title][label] = _table(rows[:_MOST_ROWS])
    return tables, notes


def _read_rows(path: Path, largest_first: str | None) -> list[dict[str, Any]]:
    with open_regular(path) as file:
        content = json.load(file)
    rows = list(content.values()) if isinstance(content, dict) else content
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError("it must be a list of objects, or objects by name")
    if isinstance(content, dict):
        rows = [{"name": name} | row for name, row in content.items()]
    return sorted(rows, key=lambda row: -value if is_number(value := row.get(largest_first)) else math.inf)


def _table(rows: list[dict[str, Any]]) -> Table:
    """A column with nothing in it is left out."""
    columns = list({name: None for row in rows for name, value in row.items() if value is not None})
    return Table(list(map(storable, columns)), [[_cell(row.get(name)) for name in columns] for row in rows])


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return shorten(storable(value), _LONGEST_CELL) if isinstance(value, str) else value
