import shlex
from pathlib import Path
from typing import Any

import click

from ..backends import Backend, load_backend
from .options import job_arguments, json_option
from .planning import PlannedTask, backend_notes, plan_spec, raise_refusal
from .report import describe_task
from .text import label, print_json, printable, say, table


@click.command()
@job_arguments
@json_option
def plan(spec: Path, backend: str, as_json: bool, **choices: Any) -> None:
    """Show what `run` would do, and why. The card need not be here.

    Example: launch plan configs/qad.yaml --gpu t4
    """
    chosen = load_backend(backend)
    job = plan_spec(spec, backend=chosen, **choices)
    raise_refusal(job.tasks, need_hardware=False)
    for problem in dict.fromkeys(planned.unavailable for planned in job.tasks if planned.unavailable):
        say(f"note: `launch run` would refuse: {problem}")
    for note in backend_notes(job.tasks, chosen):
        say(f"note: {note}")
    if as_json:
        print_json({"name": job.name, "tasks": [_document(planned, chosen) for planned in job.tasks]})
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
    for planned in job.tasks:
        step = f"{planned.task.step} (merge)" if planned.task.merges else planned.task.step
        steps_by_changes.setdefault(_changes(planned, chosen), {})[step] = None
    for changes, steps in steps_by_changes.items():
        click.echo(f"\n{', '.join(steps)}\n{changes}")


def _document(planned: PlannedTask, backend: Backend) -> dict[str, Any]:
    task, plan = planned.task, planned.plan
    return describe_task(task) | {
        "cached": planned.hit is not None,
        "needs": task.needs,
        "lane": task.lane,
        "settings": task.settings,
        "command": task.command or None,
        "target": str(plan.target),
        "cpu_fallback": plan.target.cpu_fallback,
        "request": backend.request(task.options.resources, plan.target),
        "env": plan.env,
        "rewrites": plan.rewrites,
        "rules": [{"id": rule.id, "why": rule.why} for rule in plan.rules],
    }


def _changes(planned: PlannedTask, backend: Backend) -> str:
    plan = planned.plan
    lines = [
        ("target", str(plan.target)),
        ("request", backend.request(planned.task.options.resources, plan.target)),
        *(("env", f"{name}={shlex.quote(value)}") for name, value in plan.env.items()),
        *(("rewrite", f"{name} = {value}") for name, value in plan.rewrites.items()),
        *(("rule", f"{rule.id}: {rule.why}") for rule in plan.rules),
    ]
    return "\n".join(f"  {kind:8} {printable(text)}" for kind, text in lines)
