import click

from ..backends import load_backend
from ..store.home import Home
from ..store.runs import Run
from .options import detach_option, json_option, run_argument
from .planning import plan_tasks, raise_refusal
from .watch import announce, follow, record_start, stop_requests


@click.command()
@run_argument
@detach_option
@json_option
def resume(run_id: str | None, detach: bool, as_json: bool) -> int:
    """Run what a run left unfinished, with the settings it had.

    Example: launch resume
    """
    run = Run.find(Home.find(), run_id)
    backend = load_backend(run.record.backend)
    with stop_requests(detach=detach) as stops:
        with backend.submitting(run):
            statuses = {task_id: run.status(task_id) for task_id in run.tasks}
            kept = {
                task_id: status
                for task_id, status in statuses.items()
                if (output := run.output(status)) and output.is_dir()
            }
            keys = {task_id: status.key for task_id, status in kept.items() if status.key}
            remaining = [task for task in run.record.tasks if task.id not in kept]
            tasks = plan_tasks(remaining, backend, run.home, run.record.directory, keys)
            raise_refusal(tasks, need_hardware=True)
            record_start(run, tasks)
            announce(run, tasks, backend)
        return follow(run, stops, detach=detach, as_json=as_json)
