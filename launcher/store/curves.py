"""Reading the curves that a task has logged in `curves.jsonl`."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from typing import IO, NamedTuple

from ..base.files import open_regular
from ..base.secrets import hide_in_childs_text
from ..base.text import shorten, storable
from ..protocol import CURVES_FILE
from .metrics import is_number
from .records import TaskStatus
from .runs import Run
from .unfinished import unfinished_output

MOST_CURVES = 60

_MOST_POINTS = 400
_LONGEST_NAME = 200
# Of a file that is larger than all these blocks, only they are read, at even distances.
_BLOCKS, _BLOCK_BYTES = 256, 64 * 1024

type Points = list[tuple[float, float]]


class Curves(NamedTuple):
    by_name: dict[str, Points]
    path: Path | None = None
    # Why some of the file is left out, as the end of a sentence.
    omission: str | None = None


def read_curves(run: Run, task_id: str, status: TaskStatus) -> Curves:
    """Also of an unfinished task. If a step was logged again after a checkpoint, the last counts."""
    folder = (output := run.output(status)) or unfinished_output(run, task_id, status)
    if folder is None or not os.path.exists(path := folder / CURVES_FILE):  # noqa: PTH110 (this one never raises)
        return Curves({})
    if not output and (unset := sorted(name for name in run.secrets if not os.environ.get(name))):
        # Its worker hides secrets in the file only when the child has succeeded.
        return Curves({}, path, f"the task has not finished, and {unset[0]} is not set here, so it cannot be hidden")
    try:
        with open_regular(path) as file:
            return _read(file, path)
    except OSError as error:
        return Curves({}, path, f"the file cannot be read ({error.strerror})")


def _read(file: IO[bytes], path: Path) -> Curves:
    size, omission = os.fstat(file.fileno()).st_size, None
    if size > _BLOCKS * _BLOCK_BYTES:
        omission = f"the file is larger than {_BLOCKS * _BLOCK_BYTES // 2**20} MiB, so only samples of it are drawn"
    values_by_name: dict[str, dict[float, float]] = {}
    for step, name, value in _logged_values(_blocks(file, size)):
        if name in values_by_name or len(values_by_name) < MOST_CURVES:
            values_by_name.setdefault(name, {})[step] = value
        else:
            omission = f"only the first {MOST_CURVES} are drawn"
    by_name: dict[str, Points] = {}
    for name, values in values_by_name.items():
        title = _title(name)
        by_name[f"{title} ({len(by_name) + 1})" if title in by_name else title] = thinned(
            sorted(values.items()), _MOST_POINTS
        )
    return Curves(by_name, path, omission)


def _title(name: str) -> str:
    return shorten(storable(hide_in_childs_text(name)), _LONGEST_NAME)


def latest_values(path: Path) -> tuple[float, dict[str, float]] | None:
    """The last step in a file that is being written, and the last value of each name in its final block."""
    with open_regular(path) as file:
        start, size = file.read(4), os.fstat(file.fileno()).st_size
        file.seek(offset := max(4, (size - _BLOCK_BYTES) // 4 * 4))
        text = (start + file.read(_BLOCK_BYTES + 4)).decode(json.detect_encoding(start), errors="replace")
    logged = list(_logged_values(iter([text.partition("\n")[2] if offset > 4 else text])))
    values = {name: value for _, name, value in logged}
    return (logged[-1][0], {_title(name): values[name] for name in islice(values, MOST_CURVES)}) if logged else None


def _blocks(file: IO[bytes], size: int) -> Iterator[str]:
    start = file.read(4)
    encoding = json.detect_encoding(start)
    if size <= _BLOCKS * _BLOCK_BYTES:
        yield (start + file.read(size)).decode(encoding, errors="replace")
        return
    for index in range(_BLOCKS):
        # In any encoding, a character starts at a multiple of four bytes, and the first four give the byte order.
        file.seek(max(4, (size - _BLOCK_BYTES) * index // (_BLOCKS - 1) // 4 * 4))
        text = (start + file.read(_BLOCK_BYTES + 4)).decode(encoding, errors="replace")
        yield text.partition("\n")[2] if index else text


def _logged_values(blocks: Iterator[str]) -> Iterator[tuple[float, str, float]]:
    for line in (line for block in blocks for line in block.split("\n") if "{" in line):
        with suppress(ValueError, RecursionError):
            values = json.loads(line)
            if isinstance(values, dict) and is_number(step := values.pop("step", None)):
                yield from ((float(step), name, float(value)) for name, value in values.items() if is_number(value))


def thinned(points: Points, most: int) -> Points:
    """Replaces neighbouring points by their mean, so that a long run does not make a large page."""
    groups = batched(points, math.ceil(len(points) / most))
    return [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]
