"""Plain text for people: tables, times, and other programs' output made safe for a terminal."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from ...spec.schema import Task

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(message: str) -> None:
    click.echo(message, err=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def printable(text: str) -> str:
    return _CONTROL.sub("", text.replace("\n", r"\n"))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Never wraps or cuts, so that paths can be copied. A column with nothing in it is left out."""
    cells = [[show(cell) for cell in row] for row in rows]
    columns = [column for column in zip(map(printable, header), *cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else printable(str(value))


def clock(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def money(cost: float | None) -> str:
    return "" if cost is None else f"{cost:.2f}" if cost >= 0.1 or not cost else f"{cost:.2g}"


def label(task: "Task") -> str:
    return printable(task.label)
