import click

from ...control.handle import RunHandle
from ..options import json_option, run_argument
from ..render.summary import print_summary
from ..render.text import notify


@click.command()
@run_argument
@json_option
def status(run_id: str | None, as_json: bool) -> None:
    """Show a run's tasks and results. The latest run by default.

    Example: launch status --json
    """
    handle = RunHandle.open(run_id, notify)
    handle.check_outputs()
    print_summary(handle, as_json=as_json)
