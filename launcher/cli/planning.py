"""The stages that `run`, `plan` and `resume` share: from a spec to tasks, and from tasks to plans and cache hits."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends import Backend
from ..errors import BadValue, Refusal
from ..hardware.interpreter import find_interpreter
from ..hardware.software import Software
from ..hardware.target import GpuRequest, UnknownCard, catalog_target
from ..rules.custom import with_site_rules
from ..rules.here import check_flags, plan_here, raise_refusals, task_software
from ..rules.plan import Plan
from ..spec.document import Document
from ..spec.graph import build_job
from ..spec.schema import Parallel, Task
from ..spec.steps import Flags
from ..store import cache
from ..store.digests import Digests
from ..store.home import Home
from ..store.records import TaskStatus
from .options import blame_card

type _Planned = tuple[Plan, Software, str | None]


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
    tasks = [replace(task, options=with_site_rules(task.options)) for task in job.tasks]
    with document.locating_errors():
        return PlannedJob(job.name, plan_tasks(tasks, backend, Home.find(), str(Path.cwd()), {}, gpu))


def plan_tasks(
    tasks: Sequence[Task],
    backend: Backend,
    home: Home,
    directory: str,
    known_keys: Mapping[str, str],
    gpu_flag: GpuRequest | None = None,
) -> list[PlannedTask]:
    """A task that reads an uncached output has no key yet, and its worker looks it up."""
    keys, digests, planned = dict(known_keys), Digests(home), []
    # A sweep's tasks mostly share their options and their program.
    plans: dict[tuple[str, object], _Planned] = {}
    checked = set()
    for task in tasks:
        with _blaming_step(task, gpu_flag):
            interpreter = None if task.lane else find_interpreter(task.command, os.environ | task.options.env)
            if (kind := (repr(task.options), (task.lane is None, interpreter))) not in plans:
                plans[kind] = _plan(task, backend)
            (plan, software, unavailable), hit = plans[kind], None
            if task.cache and all(task_id in keys for task_id in (*task.inputs.values(), *task.merges)):
                keys[task.id] = cache.cache_key(task, plan, keys, directory, digests)
                hit = cache.lookup(home, keys[task.id], TaskStatus(plan=plan))
            if hit is None and kind not in checked:
                checked.add(kind)
                check_flags(plan, task.options, software, os.environ)
        planned.append(PlannedTask(task, plan, hit, unavailable))
    return planned


def _plan(task: Task, backend: Backend) -> _Planned:
    resources, unavailable = task.options.resources, None
    try:
        target = backend.target(resources)
    except Refusal as refusal:
        target, unavailable = catalog_target(resources.gpu), str(refusal)
    software = task_software(task, target, os.environ)
    return plan_here(task.options, target, software, os.environ), software, unavailable


@contextmanager
def _blaming_step(task: Task, gpu_flag: GpuRequest | None) -> Iterator[None]:
    try:
        yield
    except UnknownCard as error:
        raise blame_card(error, gpu_flag, ("steps", task.step)) from None
    except BadValue as error:
        raise BadValue(("steps", task.step, *error.key), error.problem) from None


def raise_refusal(tasks: Sequence[PlannedTask], *, need_hardware: bool) -> None:
    for planned in tasks:
        raise_refusals(planned.plan, f"step {planned.task.step}")
        if need_hardware and planned.unavailable:
            raise Refusal(f"step {planned.task.step}: {planned.unavailable}")


def backend_notes(tasks: Sequence[PlannedTask], backend: Backend) -> list[str]:
    asked = dict.fromkeys(planned.task.options.resources for planned in tasks)
    return list(dict.fromkeys(note for resources in asked for note in backend.notes(resources)))
