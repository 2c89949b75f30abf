"""Showing a run as it goes, on stderr: bars on a terminal, and plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ...control.handle import RunHandle
from ...store.records import State
from .summary import describe_progress, elapsed
from .text import printable, say

_SECONDS_BETWEEN_LINES = 30
_BAR_WIDTH = 24

# Called after each refresh, with the ids of the tasks that changed.
type ShowChanges = Callable[[list[str]], None]


def open_display(handle: RunHandle) -> AbstractContextManager[ShowChanges]:
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return _bars(handle) if is_terminal else nullcontext(_lines(handle))


def _event(handle: RunHandle, task_id: str) -> str:
    status, name = handle.statuses[task_id], printable(handle.run.tasks[task_id].label)
    if status.state == State.RUNNING:
        return f"{name}: running" + (f", attempt {status.attempts}" if status.attempts > 1 else "")
    return f"{name}: {status.state}" + (f" after {taken}" if (taken := elapsed(status)) else "")


def _lines(handle: RunHandle) -> ShowChanges:
    last_line: dict[str, float] = {}

    def display(changed: list[str]) -> None:
        now = time.monotonic()
        for task_id in changed:
            status = handle.statuses[task_id]
            if not status.state.is_active or (status.state == State.RUNNING and status.attempts):
                say(_event(handle, task_id))
        for task_id in handle.running():
            if now - last_line.setdefault(task_id, now) >= _SECONDS_BETWEEN_LINES and (
                progress := handle.progress(task_id)
            ):
                say(f"{printable(handle.run.tasks[task_id].label)}: {describe_progress(progress)}")
                last_line[task_id] = now

    return display


@contextmanager
def _bars(handle: RunHandle) -> Iterator[ShowChanges]:
    # rich takes 30 ms to import, and only a terminal needs it.
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def bar(done: int, total: int) -> ProgressBar:
        return ProgressBar(total=total or None, completed=done, width=_BAR_WIDTH)

    def display(changed: list[str]) -> None:
        for task_id in changed:
            if not handle.statuses[task_id].state.is_active:
                live.console.print(Text(_event(handle, task_id)))
        grid = Table.grid(padding=(0, 2))
        for task_id in handle.running():
            progress = handle.progress(task_id)
            grid.add_row(
                Text(printable(handle.run.tasks[task_id].label)),
                bar(progress.done, progress.total) if progress else bar(0, 0),
                Text(elapsed(handle.statuses[task_id])),
                Text(describe_progress(progress)),
            )
        ended = handle.ended_count
        grid.add_row(
            Text("all tasks", "bold"), bar(ended, len(handle.statuses)), Text(f"{ended}/{len(handle.statuses)}")
        )
        live.update(grid, refresh=True)

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield display
