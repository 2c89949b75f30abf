import click

from ...control.handle import RunHandle
from ..options import json_option, run_argument
from ..render.summary import print_summary
from ..render.text import notify


@click.command()
@run_argument
@json_option
def cancel(run_id: str | None, as_json: bool) -> None:
    """Stop a run, and wait until all its processes have ended.

    Example: launch cancel
    """
    handle = RunHandle.open(run_id, notify)
    if not handle.cancel():
        notify(f"Run {handle.run.id} has already ended.")
    print_summary(handle, as_json=as_json)
