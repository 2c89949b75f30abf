"""From a spec to tasks, and from each task to its plan and to its output in the cache, if it has one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..backends import Backend
from ..base.errors import BadValue, Refusal
from ..base.frozen import frozen
from ..hardware.target import GpuRequest, UnknownCard, catalog_target
from ..rules.custom import with_site_rules
from ..rules.here import check_flags, plan_here, task_software
from ..rules.plan import Plan
from ..software.interpreter import interpreter_finder
from ..software.packages import Software
from ..software.runtime import HOST, Runtime
from ..spec.command_line import CommandDocument
from ..spec.document import Document
from ..spec.graph import build_job
from ..spec.schema import Task
from ..spec.steps import Flags
from ..store.code import Code
from ..store.home import Home
from ..store.keys import CacheKey
from ..store.records import TaskStatus
from ..store.runtimes import Runtimes, with_environments
from . import selecting
from .lookups import Lookups
from .requests import JobRequest, blame_card
from .secrets import refuse_written_secrets


@frozen
class PlannedTask:
    task: Task
    plan: Plan
    # The task's status, if its output is in the cache.
    hit: TaskStatus | None
    # Why the backend has nothing to run it on, if so.
    unavailable: str | None
    # None if it is not cached, or if the key depends on a task that has yet to run.
    key: CacheKey | None = None


@frozen
class PlannedJob:
    name: str
    tasks: list[PlannedTask]
    backend: Backend
    # The card that takes the place of the spec's, if one was asked for.
    gpu: GpuRequest | None
    code: Code
    # What the spec allows but probably does not mean.
    warnings: tuple[str, ...]
    tags: tuple[str, ...]

    @property
    def unavailable(self) -> list[str]:
        """The distinct reasons why the backend has nothing to run some task on."""
        return list(dict.fromkeys(planned.unavailable for planned in self.tasks if planned.unavailable))


def plan_spec(request: JobRequest, backend: Backend, gpu: GpuRequest | None, *, to_run: bool = True) -> PlannedJob:
    """A job that is only to be checked gets no CPU fallback, needs no weights, and is not looked up in the cache."""
    document = _document(request)
    job = build_job(document, Flags(gpu=gpu, parallel=request.parallel), to_run=to_run)
    chosen = selecting.forced(selecting.only(job.tasks, request.only), request.force)
    # The tasks of a sweep share their options, so the site's rules are added once to each distinct object.
    distinct = {id(task.options): task.options for task in chosen}
    changed = {key: merged for key, options in distinct.items() if (merged := with_site_rules(options)) != options}
    tasks = [replace(task, options=changed[key]) if (key := id(task.options)) in changed else task for task in chosen]
    home = Home.find()
    tasks, runtimes = with_environments(tasks, home), Runtimes(home, backend.engine)
    with document.locating_errors():
        refuse_written_secrets(job.name, tasks, backend)
        if is_here := backend.shares_files and to_run:
            runtimes.prepare(tasks, backend.notify)
        lookups = Lookups(home, str(Path.cwd()), tasks, backend)
        if to_run:
            lookups.list_code(tasks)
        planned = plan_tasks(tasks, backend, lookups if is_here else None, gpu, to_run=to_run, runtimes=runtimes)
    return PlannedJob(job.name, planned, backend, gpu, lookups.code, (*job.warnings, *lookups.warnings), job.tags)


def _document(request: JobRequest) -> Document:
    if request.spec is None:
        return CommandDocument(request.command, request.overrides, multirun=request.multirun)
    return Document(request.spec, request.overrides, multirun=request.multirun)


def plan_tasks(
    tasks: Sequence[Task],
    backend: Backend,
    lookups: Lookups | None,
    gpu_flag: GpuRequest | None = None,
    *,
    to_run: bool = True,
    runtimes: Runtimes | None = None,
) -> list[PlannedTask]:
    """With no `lookups`, or where a task needs one that will run, looking in the cache is left to its worker.

    Without `runtimes` that are ready on this machine, nothing is known of a step's own environment or image.
    """
    planned, inherited = [], backend.inherited()
    # Tasks with the same options and the same interpreter share one plan, and one check of its XLA flags.
    plans: dict[object, tuple[Plan, Software, str | None]] = {}
    flags_checked, finders = set(), {}
    for task in tasks:
        with _blaming_step(task, gpu_flag):
            if id(task.options) not in finders:
                finders[id(task.options)] = repr(task.options), interpreter_finder({**inherited, **task.options.env})
            options_text, find_interpreter = finders[id(task.options)]
            is_own = bool(task.environment or task.options.image)
            runtime = runtimes.of(task) if runtimes and backend.shares_files and to_run else None if is_own else HOST
            kind = options_text, "lane" if task.lane else (runtime or HOST).kind_of(task.command, find_interpreter)
            if kind not in plans:
                plans[kind] = _plan(task, backend, runtime, to_run)
            plan, software, unavailable = plans[kind]
            key, hit = lookups.look_up(task, plan) if lookups else (None, None)
            if hit is None and kind not in flags_checked:
                flags_checked.add(kind)
                check_flags(plan, task.options, software, inherited)
        planned.append(PlannedTask(task, plan, hit, unavailable, key))
    return planned


def _plan(task: Task, backend: Backend, runtime: Runtime | None, to_run: bool) -> tuple[Plan, Software, str | None]:
    """The plan, the software that it assumes, and why the backend cannot run the task, if it cannot."""
    resources, unavailable = task.options.resources, None
    try:
        target = backend.target(resources)
    except Refusal as refusal:
        target, unavailable = catalog_target(resources.gpu), str(refusal)
    if not to_run and target.cpu_fallback and target.cards:
        target = catalog_target(resources.gpu)
    inherited = backend.inherited()
    # On a backend with a file system of its own, only a lane's packages are known to be the same as here.
    is_known = task.lane or backend.shares_files
    software = task_software(task, target, inherited, runtime) if runtime and is_known else Software()
    return plan_here(task.options, target, software, inherited), software, unavailable


@contextmanager
def _blaming_step(task: Task, gpu_flag: GpuRequest | None) -> Iterator[None]:
    """Puts the step's name in front of the key of an error in the block."""
    try:
        yield
    except UnknownCard as error:
        raise blame_card(error, gpu_flag, ("steps", task.step)) from None
    except BadValue as error:
        raise BadValue(("steps", task.step, *error.key), error.problem) from None
