import shlex
from pathlib import Path
from typing import Any

import click

from ...backends.registry import choose_backend
from ...control.planning import PlannedTask, backend_notes, plan_on_chosen_card, raise_refusal
from ..options import job_arguments, json_option
from ..render.changes import plan_document, plan_lines, warn
from ..render.summary import describe_task
from ..render.text import label, print_json, say, table


@click.command()
@job_arguments
@json_option
def plan(spec: Path, backend: str, as_json: bool, **choices: Any) -> None:
    """Show what `run` would do, and why. The card need not be here.

    Example: launch plan configs/qad.yaml --gpu t4
    """
    chosen = choose_backend(backend)
    job, _ = plan_on_chosen_card(spec, backend=chosen, **choices)
    raise_refusal(job.tasks, need_hardware=False)
    for problem in dict.fromkeys(planned.unavailable for planned in job.tasks if planned.unavailable):
        say(f"note: `launch run` would refuse: {problem}")
    for note in backend_notes(job.tasks, chosen):
        say(f"note: {note}")
    warn(planned.plan for planned in job.tasks)
    requests = chosen.requests([planned.task for planned in job.tasks if planned.hit is None])
    if as_json:
        plans = {key: plan_document(plan) for key, plan in {id(each.plan): each.plan for each in job.tasks}.items()}
        print_json(
            {"name": job.name, "tasks": [_document(each, requests) | plans[id(each.plan)] for each in job.tasks]}
        )
        return
    rows = (
        (
            label(task),
            task.lane or shlex.join(task.command),
            "cached" if planned.hit else "to run",
            " ".join(task.needs),
        )
        for planned in job.tasks
        for task in [planned.task]
    )
    click.echo(table(("task", "runs", "state", "after"), rows))
    steps_by_changes: dict[str, dict[str, None]] = {}
    kinds = ((each.task.step, bool(each.task.merges), id(each.plan), requests.get(each.task.id)) for each in job.tasks)
    for planned in dict(zip(kinds, job.tasks, strict=True)).values():
        step = f"{planned.task.step} (merge)" if planned.task.merges else planned.task.step
        steps_by_changes.setdefault(plan_lines(planned.plan, requests.get(planned.task.id)), {})[step] = None
    for changes, steps in steps_by_changes.items():
        click.echo(f"\n{', '.join(steps)}\n{changes}")


def _document(planned: PlannedTask, requests: dict[str, str]) -> dict[str, Any]:
    task = planned.task
    return describe_task(task) | {
        "cached": planned.hit is not None,
        "needs": task.needs,
        "lane": task.lane,
        "settings": task.settings,
        "command": task.command or None,
        "request": requests.get(task.id),
        "secrets": task.options.secrets,
    }
