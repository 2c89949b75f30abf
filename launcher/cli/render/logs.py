"""Tasks' logs on stdout."""

import shutil
import sys
from pathlib import Path

from ...base.logs import tail
from ...control.documents import describe_task
from ...spec.schema import Task
from .text import printable

_JSON_LINES = 200


def log_document(task: Task, log: Path) -> dict[str, object]:
    return describe_task(task) | {"log": str(log) if log.exists() else None, "lines": tail(log, _JSON_LINES)}


class LogPrinter:
    """Copies logs to stdout byte for byte, with a heading whenever the output moves on to another log."""

    def __init__(self, *, headings: bool) -> None:
        # How many bytes of each log have been printed.
        self.offsets: dict[Path, int] = {}
        self._headings = headings
        self._current: Path | None = None

    def print_new(self, task: Task, log: Path) -> None:
        if not log.exists() or log.stat().st_size <= self.offsets.get(log, 0):
            return
        out = sys.stdout.buffer
        if self._headings and log != self._current:
            out.write(b"\n" * (self._current is not None) + f"==> {printable(task.label)} <==\n".encode())
        self._current = log
        with log.open("rb") as file:
            file.seek(self.offsets.get(log, 0))
            shutil.copyfileobj(file, out)
            self.offsets[log] = file.tell()
        out.flush()
