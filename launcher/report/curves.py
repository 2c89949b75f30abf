"""Reading the curves that a task has logged in `curves.jsonl`."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import IO, NamedTuple, TypeGuard

from ..base.files import open_regular
from ..base.secrets import hide_in_childs_text
from ..base.text import shorten, storable
from ..protocol import CURVES_FILE
from ..store.records import TaskStatus
from ..store.runs import Run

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


def is_number(value: object) -> TypeGuard[float]:
    """Whether it can be plotted, which rules out booleans, NaN and the infinities."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def read_curves(run: Run, task_id: str, status: TaskStatus) -> Curves:
    """Also of an unfinished task. If a step was logged again after a checkpoint, the last counts."""
    working = (run.home.cache / f"{status.key}{middle}.partial" for middle in (f".{run.id}", ""))
    folders = [output] if (output := run.output(status)) else [*working, run.task_folder(task_id) / "partial"]
    # A working folder that has become a link holds what another attempt or run has published.
    paths = (folder / CURVES_FILE for folder in folders if output or not folder.is_symlink())
    if (path := next(filter(os.path.exists, paths), None)) is None:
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
        title = shorten(storable(hide_in_childs_text(name)), _LONGEST_NAME)
        by_name[f"{title} ({len(by_name) + 1})" if title in by_name else title] = _thinned(sorted(values.items()))
    return Curves(by_name, path, omission)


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


def _thinned(points: Points) -> Points:
    """Replaces neighbouring points by their mean, so that a long run does not make a large page."""
    groups = batched(points, math.ceil(len(points) / _MOST_POINTS))
    return [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]
