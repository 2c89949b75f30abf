"""The stages that `run`, `plan` and `resume` share: from a spec to tasks, and from tasks to plans and cache hits."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.backend import Backend
from ..base.errors import BadValue, LaunchError, Refusal
from ..base.typed import unstructure
from ..cli.options import blame_card
from ..hardware.target import ANY_CARD, AUTO_CARD, GpuRequest, UnknownCard, catalog_target
from ..rules.custom import with_site_rules
from ..rules.here import check_flags, plan_here, raise_refusals, task_software
from ..rules.plan import Plan
from ..software.interpreter import interpreter_finder
from ..software.packages import Software
from ..spec.document import Document
from ..spec.graph import build_job
from ..spec.schema import Parallel, Task
from ..spec.steps import Flags
from ..store import cache
from ..store.costs import CPU, hourly_price
from ..store.digests import Digests
from ..store.home import Home
from ..store.records import TaskStatus

# A shorter value is likely to be in a spec by chance.
_SHORTEST_SECRET = 6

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


def plan_on_chosen_card(
    spec: Path, overrides: Sequence[str], gpus: Sequence[GpuRequest], parallel: Parallel | None, backend: Backend
) -> tuple[PlannedJob, GpuRequest | None]:
    gpu = next(iter(gpus), None)
    if len(gpus) > 1 or (gpu and gpu.card == AUTO_CARD):
        from .checking import choose_card

        gpu = choose_card(spec, overrides, gpus, parallel, backend)
    return plan_spec(spec, overrides, gpu, parallel, backend), gpu


def plan_spec(
    spec: Path,
    overrides: Sequence[str],
    gpu: GpuRequest | None,
    parallel: Parallel | None,
    backend: Backend,
    *,
    to_run: bool = True,
) -> PlannedJob:
    """A job that is only to be checked is planned for the card that it names, and with no look in the cache."""
    document = Document(spec, overrides)
    job = build_job(document, Flags(gpu=gpu, parallel=parallel), to_run=to_run)
    distinct = {id(task.options): task.options for task in job.tasks}
    with_rules = {key: found for key, options in distinct.items() if (found := with_site_rules(options)) != options}
    tasks = [
        replace(task, options=with_rules[key]) if (key := id(task.options)) in with_rules else task
        for task in job.tasks
    ]
    with document.locating_errors():
        _check_no_secret_is_written(tasks)
        home = Home.find() if backend.shares_files and to_run else None
        return PlannedJob(job.name, plan_tasks(tasks, backend, home, str(Path.cwd()), {}, gpu, to_run=to_run))


def plan_tasks(
    tasks: Sequence[Task],
    backend: Backend,
    home: Home | None,
    directory: str,
    known_keys: Mapping[str, str],
    gpu_flag: GpuRequest | None = None,
    *,
    to_run: bool = True,
) -> list[PlannedTask]:
    """With no `home`, or where a task reads an uncached output, it is the worker that looks in the cache."""
    keys, digests, planned, inherited = dict(known_keys), Digests(home or Home.find()), [], backend.inherited()
    # A sweep's tasks mostly share their options and their program.
    plans: dict[tuple[str, object], _Planned] = {}
    checked, finders = set(), {}
    for task in tasks:
        with _blaming_step(task, gpu_flag):
            if id(task.options) not in finders:
                finders[id(task.options)] = repr(task.options), interpreter_finder({**inherited, **task.options.env})
            options, find = finders[id(task.options)]
            interpreter = None if task.lane else find(task.command)
            if (kind := (options, (task.lane is None, interpreter))) not in plans:
                plans[kind] = _plan(task, backend, to_run)
            (plan, software, unavailable), hit = plans[kind], None
            if home and task.cache and all(task_id in keys for task_id in (*task.inputs.values(), *task.merges)):
                keys[task.id] = cache.cache_key(task, plan, keys, directory, digests)
                hit = cache.lookup(home, keys[task.id], TaskStatus(plan=plan))
            if hit is None and kind not in checked:
                checked.add(kind)
                check_flags(plan, task.options, software, inherited)
        planned.append(PlannedTask(task, plan, hit, unavailable))
    return planned


def _plan(task: Task, backend: Backend, to_run: bool) -> _Planned:
    resources, unavailable = task.options.resources, None
    try:
        target = backend.target(resources)
    except Refusal as refusal:
        target, unavailable = catalog_target(resources.gpu), str(refusal)
    if not to_run and target.cpu_fallback and target.cards:
        target = catalog_target(resources.gpu)
    inherited = backend.inherited()
    # Where the job has files of its own, only a lane's packages are known to be the same as here.
    software = task_software(task, target, inherited) if task.lane or backend.shares_files else Software()
    return plan_here(task.options, target, software, inherited), software, unavailable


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


def _check_no_secret_is_written(tasks: Sequence[Task]) -> None:
    values = {name: os.environ.get(name, "") for task in tasks for name in task.options.secrets}
    for name, value in values.items():
        for task in tasks if len(value) >= _SHORTEST_SECRET else ():
            if json.dumps(value)[1:-1] in json.dumps(unstructure(task)):
                raise BadValue(
                    ("steps", task.step),
                    f"this step holds the value of the secret {name}, which would be recorded. Let it read ${name}.",
                )


def require_secrets(tasks: Sequence[PlannedTask], backend: Backend) -> None:
    for planned in tasks:
        for name in planned.task.options.secrets if planned.hit is None else ():
            if not backend.has_secret(name):
                raise LaunchError(f"step {planned.task.step}: secrets: {name} is not set. Export it, and run again.")


def require_prices(tasks: Sequence[PlannedTask], prices: Mapping[str, float]) -> None:
    for planned in tasks:
        resources, target = planned.task.options.resources, planned.plan.target
        if planned.hit is None and hourly_price(prices, resources, target) is None:
            card = resources.gpu.card if resources.gpu.count else CPU
            if card == ANY_CARD:
                raise LaunchError(f"--max-cost: step {planned.task.step} takes any card. Name one that has a price.")
            raise LaunchError(f"--max-cost needs a price for {card}. Add `prices: {{{card}: 0.5}}` to the site file.")


def backend_notes(tasks: Sequence[PlannedTask], backend: Backend) -> list[str]:
    asked = {id(planned.task.options): planned.task.options.resources for planned in tasks}.values()
    return list(dict.fromkeys(note for resources in asked for note in backend.notes(resources)))
