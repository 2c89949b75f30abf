import click

from ...control.handle import RunHandle
from ..options import json_option, run_and_task, run_argument, task_argument
from ..render.logs import LogPrinter, log_document
from ..render.text import notify, print_json


@click.command()
@run_argument
@task_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the tasks end.")
@json_option
def logs(run_id: str | None, task: str | None, follow: bool, as_json: bool) -> None:
    """Print the logs of a run, or of one step or task in it.

    Example: launch logs train -f
    """
    run_id, task = run_and_task(run_id, task)
    handle = RunHandle.open(run_id, notify)
    tasks = handle.select(task)
    if as_json:
        final = {each.id: (each, log) for each, log in handle.logs(tasks, follow=follow)}
        print_json({"run": handle.run.id, "tasks": [log_document(*pair) for pair in final.values()]})
        return
    printer = LogPrinter(headings=len(tasks) > 1)
    for each, log in handle.logs(tasks, follow=follow):
        printer.print_new(each, log)
    if not printer.offsets:
        notify(f"No output so far ({', '.join(sorted({handle.statuses[each.id].state for each in tasks}))}).")
