from pathlib import Path

import click

from ...control.documents import describe_task
from ...control.handle import RunHandle
from ..options import json_option, run_and_task, run_argument, task_argument
from ..render.text import notify, print_json, table


@click.command()
@run_argument
@task_argument
@click.option("--to", "folder", type=click.Path(path_type=Path), help="Also copy each output to FOLDER/TASK.")
@json_option
def fetch(run_id: str | None, task: str | None, folder: Path | None, as_json: bool) -> None:
    """Bring the outputs and logs of a run, a step or a task to this machine, and print where they are.

    Example: launch fetch train --to models
    """
    run_id, task = run_and_task(run_id, task)
    handle = RunHandle.open(run_id, notify)
    outputs = [(handle.run.tasks[task_id], path) for task_id, path in handle.fetch(handle.select(task), folder).items()]
    if as_json:
        tasks = [
            describe_task(fetched) | {"output": str(path), "partial": handle.statuses[fetched.id].output is None}
            for fetched, path in outputs
        ]
        print_json({"run": handle.run.id, "tasks": tasks})
    elif outputs:
        click.echo(table(("task", "output"), ((fetched.label, path) for fetched, path in outputs)))
