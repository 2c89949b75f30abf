"""The metrics and warnings that a child leaves in its output, cut to a size that a task's status can hold."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeGuard

from ..base.files import open_regular
from ..base.secrets import MARK, hide, hide_in_childs_text
from ..base.text import decode, shorten, storable
from ..protocol import METRICS_FILE, WARNINGS_FILE
from .home import Home
from .records import TaskStatus

_MOST_METRICS_BYTES = 32 * 2**20
_MOST_WARNINGS_BYTES = 2**20

_MOST_METRICS = 1000
# The length of one task's metrics as indented JSON.
_MOST_CHARACTERS = 100_000
_MOST_DEPTH = 16
_LONGEST_NAME = 200
_LONGEST_TEXT = 2000
# A longer integer would not fit a float, which is what many programs read JSON's numbers as.
_MOST_DIGITS = 300
_MOST_WARNINGS = 20
_LONGEST_WARNING = 1000


def with_output(status: TaskStatus, home: Home, folder: Path) -> TaskStatus:
    """The status with this output, and with the metrics and warnings that the child left in it."""
    metrics, problem = read_metrics(folder / METRICS_FILE)
    warnings = (*read_warnings(folder / WARNINGS_FILE), *filter(None, [problem]))
    return replace(status, output=str(folder.relative_to(home.path)), metrics=metrics, warnings=warnings)


def read_metrics(path: Path) -> tuple[dict[str, object], str | None]:
    """The metrics, and a warning if any are left out."""
    try:
        whole = load_metrics(path)
    except FileNotFoundError:
        return {}, None
    except OSError as error:
        return {}, f"{path} cannot be read ({error.strerror}), so no metrics are shown."
    except ValueError as error:
        return {}, f"{path} {error}, so no metrics are shown."
    metrics, is_whole = _fit(whole)
    return metrics, None if is_whole else f"its metrics are too large, so some are shortened or left out. See {path}."


def load_metrics(path: Path) -> dict[str, object]:
    """All that the file holds. Numbers that strict JSON cannot hold, such as NaN, stay text."""
    with open_regular(path) as file:
        data = file.read(_MOST_METRICS_BYTES + 1)
    if len(data) > _MOST_METRICS_BYTES:
        raise ValueError(f"is larger than {_MOST_METRICS_BYTES // 2**20} MiB")
    try:
        whole = json.loads(decode(data), strict=False, parse_constant=str, parse_float=_float, parse_int=_integer)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except ValueError:
        whole = None
    if not isinstance(whole, dict):
        raise ValueError("is not a JSON object")
    return whole


def _float(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _integer(text: str) -> int | str:
    return int(text) if len(text) <= _MOST_DIGITS else text


def _fit(whole: Mapping[str, object]) -> tuple[dict[str, object], bool]:
    """The metrics that fit, in their order, and whether that is all of them. The smallest have the first claim."""
    sizes = {name: _size(value, _MOST_CHARACTERS) for name, value in islice(whole.items(), _MOST_METRICS)}
    room, too_large = _MOST_CHARACTERS, set()
    for name in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[name]) < 0:
            too_large.add(name)
    metrics: dict[str, object] = {}
    is_whole = len(sizes) == len(whole) and not too_large
    for name in sizes:
        value, full_name = whole[name], _safe_text(name)
        is_whole &= len(full_name) <= _LONGEST_NAME
        if isinstance(value, str):
            text, length = _safe_text(value), 40 if name in too_large else _LONGEST_TEXT
            is_whole &= len(text) <= length
            value = shorten(text, length)
        elif name in too_large and isinstance(value, list | dict):
            value = f"[{len(value)} values]"
        metrics[_unused(shorten(full_name, _LONGEST_NAME), metrics)] = safe(value)
    return metrics, is_whole


def _size(value: object, room: int, depth: int = 0) -> int:
    """About the value's length as indented JSON. Counting stops once that is more than `room`."""
    size = 10 + 2 * depth
    if not isinstance(value, list | dict):
        return size + len(json.dumps(value[:_LONGEST_TEXT] if isinstance(value, str) and not depth else value))
    if depth == _MOST_DEPTH:
        return _MOST_CHARACTERS + 1
    size += len(json.dumps(list(islice(value, room)))) if isinstance(value, dict) else 0
    for item in value.values() if isinstance(value, dict) else value:
        if size > room:
            break
        size += _size(item, room - size, depth + 1)
    return size


def safe(value: object, depth: int = 0) -> object:
    """A metric with no secret in it, and no character that cannot be stored, down to a depth that is never shown."""
    if depth > 2 * _MOST_DEPTH:
        return value
    if isinstance(value, dict):
        items: dict[str, object] = {}
        for name, item in value.items():
            items[_unused(_safe_text(name), items)] = safe(item, depth + 1)
        return items
    if isinstance(value, list):
        return [safe(item, depth + 1) for item in value]
    if isinstance(value, str):
        return _safe_text(value)
    # A secret may be all digits.
    return MARK if type(value) is int and hide(str(value)) != str(value) else value


def _safe_text(text: str) -> str:
    return storable(hide_in_childs_text(text))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    """Two names can become one when they are shortened or a secret is hidden."""
    while name in taken:
        name += f" ({len(taken) + 1})"
    return name


def read_warnings(path: Path) -> list[str]:
    """The first distinct lines, and then a line that says so if there is more."""
    try:
        with open_regular(path) as file:
            data = file.read(_MOST_WARNINGS_BYTES + 1)
    except FileNotFoundError:
        return []
    except OSError as error:
        return [f"{path} cannot be read ({error.strerror}), so its warnings are not shown."]
    is_cut, lines = len(data) > _MOST_WARNINGS_BYTES, _safe_text(decode(data)).splitlines()
    # A line that was cut may end in half a secret.
    distinct = list(dict.fromkeys(line for line in (lines[:-1] if is_cut else lines) if line.strip()))
    shown = [shorten(line, _LONGEST_WARNING) for line in distinct[:_MOST_WARNINGS]]
    return shown + [f"its warnings are too long to show in full. See {path}."] * (is_cut or shown != distinct)


def is_number(value: object) -> TypeGuard[float]:
    """Whether it can be plotted and compared, which rules out booleans, NaN and the infinities."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
