import sys
from pathlib import Path

import click

from ...base.logs import tail
from ...control.handle import RunView
from ..options import chosen_tasks, json_option, run_argument, task_argument
from ..render.summary import describe_task
from ..render.text import label, print_json, say
from ..watch import pauses

_BLOCK_BYTES = 64 * 1024
_JSON_LINES = 200


@click.command()
@run_argument
@task_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the tasks end.")
@json_option
def logs(run_id: str | None, task: str | None, follow: bool, as_json: bool) -> None:
    """Print the logs of a run, or of one step or task in it.

    Example: launch logs train -f
    """
    run, chosen = chosen_tasks(run_id, task)
    view = RunView(run)
    printer = _Printer(headings=len(chosen) > 1)
    unfinished = chosen
    for _ in pauses():
        view.backend.fetch_logs(run, [each.id for each in unfinished])
        for each in [] if as_json else unfinished:
            printer.print_new(label(each), run.log(each.id))
        unfinished = [each for each in unfinished if view.statuses[each.id].state.is_active]
        if not (follow and unfinished):
            break
        view.refresh()
    if as_json:
        tasks = [
            describe_task(each) | {"log": str(log) if log.exists() else None, "lines": tail(log, _JSON_LINES)}
            for each in chosen
            for log in [run.log(each.id)]
        ]
        print_json({"run": run.id, "tasks": tasks})
    elif not printer.offsets:
        say(f"No output so far ({', '.join(sorted({view.statuses[each.id].state for each in chosen}))}).")


class _Printer:
    """Copies logs to stdout byte for byte, with a heading whenever the output moves to another one."""

    def __init__(self, *, headings: bool) -> None:
        self.offsets: dict[Path, int] = {}
        self._headings = headings
        self._current: Path | None = None

    def print_new(self, name: str, log: Path) -> None:
        if not log.exists() or log.stat().st_size <= self.offsets.get(log, 0):
            return
        out = sys.stdout.buffer
        if self._headings and log != self._current:
            out.write(b"\n" * (self._current is not None) + f"==> {name} <==\n".encode())
        self._current = log
        with log.open("rb") as file:
            file.seek(self.offsets.get(log, 0))
            while block := file.read(_BLOCK_BYTES):
                out.write(block)
            self.offsets[log] = file.tell()
        out.flush()
