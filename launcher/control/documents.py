"""A run as plain data: what `--json` prints, what the Python API returns, and what a notification reads."""

from typing import Any, TypedDict, cast

from ..base.typed import Plain, unstructure
from ..rules.plan import Plan
from ..spec.schema import Task
from ..store.costs import total_cost
from .handle import RunHandle

# The fields of a task's status that its document has as they are.
_OUTCOME_FIELDS = ("state", "cause", "detail", "diagnosis", "attempts", "metrics", "warnings", "picks")
_USAGE_FIELDS = ("started", "finished", "seconds", "cost", "host_mib", "device_mib", "phases", "gpu_busy")


class TaskDocument(TypedDict):
    id: str
    step: str
    point: dict[str, Plain]
    shard: int | str | None
    state: str
    cause: str | None
    detail: str | None
    diagnosis: dict[str, str] | None
    attempts: int
    metrics: dict[str, Any]
    warnings: list[str]
    picks: dict[str, dict[str, Any]]
    started: float | None
    finished: float | None
    seconds: float
    cost: float | None
    host_mib: int | None
    device_mib: int | None
    phases: dict[str, float]
    gpu_busy: float | None
    output: str | None
    log: str | None
    progress: dict[str, Any] | None
    target: str | None
    cpu_fallback: bool
    rewrites: dict[str, Any]
    packages: dict[str, str]
    plans: dict[str, dict[str, Any]] | None


class RunDocument(TypedDict):
    run: str
    name: str
    state: str
    cost: float | None
    tags: list[str]
    submitted: dict[str, Any]
    resumes: list[dict[str, Any]]
    tasks: list[TaskDocument]


def run_document(handle: RunHandle) -> RunDocument:
    run, record = handle.run, handle.run.record
    submitted, *resumes = (
        {name: value for name, value in unstructure(each).items() if name != "continued"}
        | {"diff": each.diff and str(run.folder / each.diff)}
        for each in (record.submitted, *record.resumes)
    )
    return RunDocument(
        run=run.id,
        name=record.name,
        state=handle.state.value,
        cost=total_cost(handle.statuses.values()),
        tags=list(record.tags),
        submitted=submitted | {"time": submitted["time"] or record.created},
        resumes=resumes,
        tasks=[_task_document(handle, task_id) for task_id in handle.statuses],
    )


def describe_task(task: Task) -> dict[str, object]:
    """The keys that a task starts with in every document."""
    shard = "merge" if task.merges else task.shard and task.shard.index
    return {"id": task.id, "step": task.step, "point": task.point, "shard": shard}


def _task_document(handle: RunHandle, task_id: str) -> TaskDocument:
    run, status, plans = handle.run, handle.statuses[task_id], differing_plans(handle, task_id)
    document = {
        **describe_task(run.tasks[task_id]),
        **{name: unstructure(getattr(status, name)) for name in (*_OUTCOME_FIELDS, *_USAGE_FIELDS)},
        "output": status.output and str(run.output(status)),
        "log": str(run.log(task_id)) if run.log(task_id).exists() else None,
        "progress": unstructure(handle.progress(task_id)),
        "target": status.plan and str(status.plan.target),
        "cpu_fallback": bool(status.plan and status.plan.target.cpu_fallback),
        "rewrites": status.plan.rewrites if status.plan else {},
        "packages": status.plan.packages if status.plan else {},
        "plans": plans and {"submitted": plan_document(plans[0]), "actual": plan_document(plans[1])},
    }
    return cast(TaskDocument, document)


def differing_plans(handle: RunHandle, task_id: str) -> tuple[Plan, Plan] | None:
    """The submitter's plan and the worker's, if the worker found another card or environment than was planned for."""
    submitted, actual = handle.run.submitted_plan(task_id), handle.statuses[task_id].plan
    if submitted is None or actual is None:
        return None
    planned, got = ((str(plan.target), plan.env, plan.rewrites) for plan in (submitted, actual))
    return None if planned == got else (submitted, actual)


def plan_document(plan: Plan) -> dict[str, object]:
    return {
        "target": str(plan.target),
        "cpu_fallback": plan.target.cpu_fallback,
        "python": plan.python,
        "packages": plan.packages,
        "env": plan.env,
        "rewrites": plan.rewrites,
        "rules": unstructure(plan.rules),
        "warnings": [{"id": warning.id, "why": warning.why} for warning in plan.warnings],
    }
