"""The stages that `run`, `plan` and `resume` share: from a spec to tasks, and from tasks to plans and cache hits."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..backends import Backend
from ..errors import BadValue, Refusal
from ..hardware.target import GpuRequest, catalog_target
from ..rules.engine import Plan, plan_here
from ..spec.document import Document
from ..spec.graph import build_job
from ..spec.schema import Parallel, Task
from ..spec.steps import Flags
from ..store import cache
from ..store.digests import Digests
from ..store.home import Home
from ..store.records import TaskStatus


@dataclass(frozen=True)
class PlannedTask:
    task: Task
    plan: Plan
    # The task's status, if its output is in the cache.
    hit: TaskStatus | None
    # Why the backend has nothing to run it on.
    unavailable: str | None


@dataclass(frozen=True)
class PlannedJob:
    name: str
    tasks: list[PlannedTask]


def plan_spec(
    spec: Path, overrides: Sequence[str], gpu: GpuRequest | None, parallel: Parallel | None, backend: Backend
) -> PlannedJob:
    document = Document(spec, overrides)
    job = build_job(document, Flags(gpu=gpu, parallel=parallel))
    with document.locating_errors():
        return PlannedJob(job.name, plan_tasks(job.tasks, backend, Home.find(), str(Path.cwd()), {}))


def plan_tasks(
    tasks: Sequence[Task], backend: Backend, home: Home, directory: str, known_keys: Mapping[str, str]
) -> list[PlannedTask]:
    """A task that reads an uncached output has no key yet, and its worker looks it up."""
    keys, digests, planned = dict(known_keys), Digests(home), []
    plans: dict[str, tuple[Plan, str | None]] = {}
    for task in tasks:
        if (options := repr(task.options)) not in plans:
            plans[options] = _plan(task, backend)
        (plan, unavailable), hit = plans[options], None
        if task.cache and all(task_id in keys for task_id in (*task.inputs.values(), *task.merges)):
            keys[task.id] = cache.cache_key(task, plan, keys, directory, digests)
            hit = cache.lookup(home, keys[task.id], TaskStatus(plan=plan))
        planned.append(PlannedTask(task, plan, hit, unavailable))
    return planned


def _plan(task: Task, backend: Backend) -> tuple[Plan, str | None]:
    resources, unavailable = task.options.resources, None
    try:
        target = backend.target(resources)
    except Refusal as refusal:
        target, unavailable = catalog_target(resources.gpu), str(refusal)
    try:
        return plan_here(task.options, target, os.environ), unavailable
    except BadValue as error:
        raise BadValue(("steps", task.step, *error.key), error.problem) from None


def raise_refusal(tasks: Sequence[PlannedTask], *, need_hardware: bool) -> None:
    for planned in tasks:
        for refusal in planned.plan.refusals:
            raise Refusal(f"step {planned.task.step} is refused by the rule {refusal.id!r}: {refusal.why}")
        if need_hardware and planned.unavailable:
            raise Refusal(f"step {planned.task.step}: {planned.unavailable}")


def backend_notes(tasks: Sequence[PlannedTask], backend: Backend) -> list[str]:
    asked = dict.fromkeys(planned.task.options.resources for planned in tasks)
    return list(dict.fromkeys(note for resources in asked for note in backend.notes(resources)))
