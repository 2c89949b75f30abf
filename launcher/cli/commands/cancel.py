import click

from ...control.handle import RunHandle
from ..options import json_option, run_argument, task_argument
from ..render.summary import print_summary
from ..render.text import notify


@click.command()
@run_argument
@task_argument
@json_option
def cancel(run_id: str | None, task: str | None, as_json: bool) -> None:
    """Stop a run, or one step or task of it, and wait until its processes have ended.

    Example: launch cancel
    """
    handle = RunHandle.open(run_id, notify)
    if task is None and not handle.cancel():
        notify(f"Run {handle.run.id} has already ended.")
    elif task is not None and not handle.cancel_tasks(handle.select(task)):
        notify(f"In run {handle.run.id}, {task} has already ended.")
    print_summary(handle, as_json=as_json)
