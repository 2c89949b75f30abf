"""A planned job: its tasks and their plans.

By task id, `requests` has what the backend would ask for, and `reasons` why the task is not a cache hit.
"""

import shlex
from collections.abc import Mapping

from ...control.documents import describe_task, plan_document
from ...control.planning import PlannedJob
from .plan import plan_lines
from .text import printable, table


def job_document(job: PlannedJob, requests: Mapping[str, str], reasons: Mapping[str, str]) -> dict[str, object]:
    distinct = {id(planned.plan): planned.plan for planned in job.tasks}
    plans = {identity: plan_document(plan) for identity, plan in distinct.items()}
    tasks = [
        describe_task(task := planned.task)
        | {"cached": planned.hit is not None, "needs": task.needs, "lane": task.lane, "settings": task.settings}
        | {"command": task.command or None, "request": requests.get(task.id), "secrets": task.options.secrets}
        | {"why": reasons.get(task.id)}
        | plans[id(planned.plan)]
        for planned in job.tasks
    ]
    return {"name": job.name, "tasks": tasks}


def job_text(job: PlannedJob, requests: Mapping[str, str], reasons: Mapping[str, str]) -> str:
    """A table of the tasks, why each cached one will run, and each distinct plan under the steps that have it."""
    rows, distinct = [], {}
    for planned in job.tasks:
        task, state = planned.task, "cached" if planned.hit else "to run"
        rows.append((task.label, task.lane or shlex.join(task.command), state, " ".join(task.needs)))
        step = f"{task.step} (merge)" if task.merges else task.step
        distinct[step, id(planned.plan), requests.get(task.id)] = planned.plan
    steps_by_plan: dict[str, dict[str, None]] = {}
    for (step, _, request), plan in distinct.items():
        steps_by_plan.setdefault(plan_lines(plan, request), {})[step] = None
    plans = (f"{', '.join(steps)}\n{lines}" for lines, steps in steps_by_plan.items())
    return "\n\n".join(filter(None, [table(("task", "runs", "state", "after"), rows), _why(job, reasons), *plans]))


def _why(job: PlannedJob, reasons: Mapping[str, str]) -> str:
    """The tasks of a step that have the same reason share a line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for task in (planned.task for planned in job.tasks if planned.task.id in reasons):
        alike.setdefault((task.step, reasons[task.id]), []).append(task.id)
    lines = (
        f"{ids[0]} will run: {reason}" if len(ids) == 1 else f"{len(ids)} tasks of {step} will run: {reason}"
        for (step, reason), ids in alike.items()
    )
    return "\n".join(map(printable, lines))
