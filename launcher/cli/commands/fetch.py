import shutil
from pathlib import Path

import click

from ...base.errors import LaunchError
from ...control.handle import RunView
from ..options import chosen_tasks, json_option, run_argument, task_argument
from ..render.summary import describe_task
from ..render.text import label, print_json, say, table


@click.command()
@run_argument
@task_argument
@click.option("--to", "folder", type=click.Path(path_type=Path), help="Also copy each output to FOLDER/TASK.")
@json_option
def fetch(run_id: str | None, task: str | None, folder: Path | None, as_json: bool) -> None:
    """Bring the outputs and logs of a run, a step or a task to this machine, and print where they are.

    Example: launch fetch train --to models
    """
    run, chosen = chosen_tasks(run_id, task)
    view = RunView(run)
    outputs = {each.id: output for each in chosen if (output := run.output(view.statuses[each.id]))}
    if folder and (taken := [folder / task_id for task_id in outputs if (folder / task_id).exists()]):
        raise LaunchError(f"{taken[0]} exists, and would be overwritten. Move it, or give --to another folder.")
    view.backend.fetch_logs(run, [each.id for each in chosen])
    for task_id, output in outputs.items():
        view.backend.fetch_output(run, view.statuses[task_id])
        if folder:
            outputs[task_id] = shutil.copytree(output, folder.absolute() / task_id)
    if unfinished := len(chosen) - len(outputs):
        say(f"note: {unfinished} of {len(chosen)} tasks have no output. See `launch status {run.id}`.")
    if as_json:
        tasks = [describe_task(run.tasks[task_id]) | {"output": str(path)} for task_id, path in outputs.items()]
        print_json({"run": run.id, "tasks": tasks})
    elif outputs:
        click.echo(table(("task", "output"), ((label(run.tasks[task_id]), path) for task_id, path in outputs.items())))
