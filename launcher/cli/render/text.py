"""Plain text for people: tables, times, and other programs' output made safe for a terminal."""

import csv
import json
import math
import re
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import click

from ...base.secrets import hide, hide_in
from ...base.text import storable

# Escape sequences, control characters, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def say(message: str) -> None:
    click.echo(hide(message), err=True)


def notify(message: str) -> None:
    """Says one line that may hold names from a spec."""
    say(printable(message))


def print_json(document: object) -> None:
    click.echo(json.dumps(_strict(hide_in(document)), indent=2, allow_nan=False))


def _strict(value: object) -> object:
    """Strict JSON has no NaN or infinity, and no half of a UTF-16 pair."""
    if isinstance(value, str):
        return value if value.isascii() else storable(value)
    if isinstance(value, dict):
        return {_strict(name): _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    return storable(hide(_CONTROL.sub("", text.replace("\n", r"\n"))))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Never wraps or cuts, so that paths can be copied. A column with nothing in it is left out."""
    cells = [[show(cell) for cell in row] for row in rows]
    columns = [column for column in zip(map(printable, header), *cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))


def folded_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table that is wider than the terminal is given in parts, each with the first column. A pipe gets it whole."""
    if not sys.stdout.isatty():
        return table(header, rows)

    def part(first: int, stop: int) -> str:
        return table([header[0], *header[first:stop]], [[row[0], *row[first:stop]] for row in rows])

    parts, first, width = [], 1, shutil.get_terminal_size().columns
    for column in range(2, len(header)):
        if max(map(len, part(first, column + 1).split("\n"))) > width:
            parts.append(part(first, column))
            first = column
    return "\n\n".join([*parts, part(first, len(header))])


def show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else printable(str(value))


def clock(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def write_csv(name: str, rows: Iterable[Sequence[object]]) -> None:
    """To the named file, or for "-" to stdout."""

    def inert(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        text = printable(value) if isinstance(value, str) else None
        return value if text is None else "'" * text.startswith(("=", "+", "-", "@", "\t")) + text

    with nullcontext(sys.stdout) if name == "-" else Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)
