from contextlib import chdir
from dataclasses import replace

import click

from ...backends.registry import backend_of
from ...base.errors import LaunchError
from ...control.planning import plan_tasks, raise_refusal, require_prices, require_secrets
from ...store.costs import is_spent, total_cost
from ...store.home import Home
from ...store.runs import Run
from ...store.snapshot import take_snapshot
from ..options import cost_option, detach_option, json_option, run_argument
from ..render.text import money
from ..watch import announce, follow, record_start, stop_requests


@click.command()
@run_argument
@cost_option
@detach_option
@json_option
def resume(run_id: str | None, max_cost: float | None, detach: bool, as_json: bool) -> int:
    """Run what a run left unfinished, with the settings it had.

    Example: launch resume
    """
    run = Run.find(Home.find(), run_id)
    backend = backend_of(run)
    with stop_requests(detach=detach) as stops:
        with backend.submitting(run), run.home.locked():
            statuses = {task_id: run.status(task_id) for task_id in run.tasks}
            kept = {
                task_id: status
                for task_id, status in statuses.items()
                if (output := run.output(status)) and (output.is_dir() or not backend.shares_files)
            }
            keys = {task_id: status.key for task_id, status in kept.items() if status.key}
            remaining = [task for task in run.record.tasks if task.id not in kept]
            # The originals may have changed since the snapshot, so a remote task's key is left to its worker.
            home = None if backend.is_remote else run.home
            tasks = plan_tasks(remaining, backend, home, run.record.directory, keys)
            require_secrets(tasks, backend)
            raise_refusal(tasks, need_hardware=True)
            if max_cost is not None:
                require_prices(tasks, run.record.prices)
                run.publish(replace(run.record, max_cost=max_cost))
            if tasks and is_spent(run.record.max_cost, statuses.values()):
                spent = money(total_cost(statuses.values()))
                raise LaunchError(f"run {run.id} has cost {spent}, which is its budget. Pass a higher --max-cost.")
            if backend.is_remote and tasks and run.record.snapshot is None:
                # Every task was a cache hit at first, and an output has since been removed.
                with chdir(run.record.directory):
                    snapshot = take_snapshot(run, run.record.tasks, shares_files=backend.shares_files)
                run.publish(replace(run.record, snapshot=snapshot))
            record_start(run, tasks)
            announce(run, tasks, backend)
        return follow(run, stops, detach=detach, as_json=as_json)
