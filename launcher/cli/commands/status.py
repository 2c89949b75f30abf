import click

from ...control.handle import RunView
from ...store.home import Home
from ...store.runs import Run
from ..options import json_option, run_argument
from ..render.summary import report


@click.command()
@run_argument
@json_option
def status(run_id: str | None, as_json: bool) -> None:
    """Show a run's tasks and results. The latest run by default.

    Example: launch status --json
    """
    report(RunView(Run.find(Home.find(), run_id)), as_json=as_json)
