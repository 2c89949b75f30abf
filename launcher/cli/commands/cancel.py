import click

from ...control.handle import RunView
from ...store.home import Home
from ...store.runs import Run
from ..options import json_option, run_argument
from ..render.summary import report
from ..render.text import say
from ..watch import pauses


@click.command()
@run_argument
@json_option
def cancel(run_id: str | None, as_json: bool) -> None:
    """Stop a run, and wait until all its processes have ended.

    Example: launch cancel
    """
    view = RunView(Run.find(Home.find(), run_id))
    if not view.active:
        say(f"Run {view.run.id} has already ended.")
    for _ in pauses():
        if not view.active:
            break
        view.backend.cancel(view.run)
        view.refresh()
    report(view, as_json=as_json)
