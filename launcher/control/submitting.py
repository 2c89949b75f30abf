"""Planning a job, submitting it as a new run, and resuming a run.

`checking` and `sizing` are imported only where they are used: their thread pool would slow every start by a tenth.
"""

import platform
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path

from ..backends import Backend
from ..backends.registry import backend_of, choose_backend
from ..base.errors import LaunchError
from ..base.typed import unstructure
from ..plugins import lane_versions
from ..rules.here import raise_refusals
from ..spec.schema import Task
from ..store import cache
from ..store.code import Code, learn_results
from ..store.costs import is_spent, money, total_cost
from ..store.home import Home
from ..store.notices import clear_notices
from ..store.records import RunRecord, Snapshot, TaskStatus
from ..store.runs import Run
from ..store.snapshot import take_snapshot
from .downloads import download_inputs
from .handle import RunHandle
from .lookups import Lookups
from .planning import PlannedJob, PlannedTask, plan_spec, plan_tasks
from .preflight import notes_and_warnings, require_prices, require_runnable
from .requests import JobRequest, Notify
from .resuming import kept_tasks, staying_cancelled_on_error, upgrade_released_snapshot, warn_of_later_edits


def plan(request: JobRequest, notify: Notify) -> PlannedJob:
    """What `submit` would do. A card that the backend lacks is a note here, and not an error."""
    job = _plan_on_chosen_card(request, choose_backend(request.on), notify)
    for planned in job.tasks:
        raise_refusals(planned.plan, f"step {planned.task.step}")
    job = _sized(job, notify, compares=True)
    for problem in job.unavailable:
        notify(f"note: `launch run` would refuse: {problem}")
    for line in notes_and_warnings(job.tasks, job.backend):
        notify(line)
    return job


def submit(
    request: JobRequest,
    notify: Notify,
    *,
    check: bool | None = None,
    max_cost: float | None = None,
    before_start: Callable[[], None] = lambda: None,
) -> RunHandle:
    """Records a new run and starts its tasks, without waiting for them.

    By default a job is checked first if it has lanes on remote cards. Until `before_start` is called, an interruption
    leaves nothing behind.
    """
    backend, home = choose_backend(request.on), Home.find()
    # The lock keeps `gc` from removing a cache hit before the record names it.
    with ExitStack() as until_recorded:
        # With no cache there are no hits to protect, and a bad spec should leave no state folder.
        if had_cache := home.cache.is_dir():
            until_recorded.enter_context(home.locked())
        job = _plan_on_chosen_card(request, backend, notify)
        require_runnable(job.tasks, backend)
        if max_cost is not None:
            require_prices(job.tasks, backend.prices)
        job = _sized(job, notify, compares=check is not False)
        record = _new_record(request, job, max_cost)
        has_lanes_on_cards = any(each.task.lane and each.plan.target.on_gpu and not each.hit for each in job.tasks)
        if check or (check is None and backend.is_remote and has_lanes_on_cards):
            from .checking import check_before_submitting

            record = replace(record, flops=check_before_submitting(job, notify))
        download_inputs(job.tasks, backend)
        before_start()
        if not had_cache:
            until_recorded.enter_context(home.locked())
        run = Run.reserve(home)
        with backend.submitting(run):
            if backend.is_remote and not all(planned.hit for planned in job.tasks):
                record = replace(record, snapshot=_snapshot(run, record.tasks, job.code, backend, notify))
            job.code.write(run)
            _reset_statuses(run, job.tasks)
            run.publish(record)
            until_recorded.close()
            _announce(run, job.tasks, backend, notify)
    return RunHandle(run, notify)


def resume(run_id: str | None, notify: Notify, *, max_cost: float | None = None) -> RunHandle:
    """Starts what a run has left unfinished, with the settings that it had, and does not wait for it."""
    run = Run.find(Home.find(), run_id)
    backend = backend_of(run)
    with staying_cancelled_on_error(run), backend.submitting(run), run.home.locked():
        statuses = {task_id: run.status(task_id) for task_id in run.tasks}
        kept = kept_tasks(run, statuses, shares_files=backend.shares_files)
        remaining = [task for task in run.record.tasks if task.id not in kept]
        lookups, earlier_code = Lookups(run.home, run.record.directory, backend, kept), Code.read(run)
        # Without a snapshot, what is left runs today's code.
        if lists_code := bool(remaining) and run.record.snapshot is None:
            learn_results(run)
            lookups.list_code(run.record.tasks)
        # The project's files may have changed since the snapshot, so a remote task's key is left to its worker.
        tasks = plan_tasks(remaining, backend, None if backend.is_remote else lookups)
        require_runnable(tasks, backend)
        if max_cost is not None:
            require_prices(tasks, run.record.prices)
        if tasks and is_spent(run.record.max_cost if max_cost is None else max_cost, statuses.values()):
            spent = money(total_cost(statuses.values()))
            raise LaunchError(f"run {run.id} has cost {spent}, which is its budget. Pass a higher --max-cost.")
        if max_cost is not None:
            run.publish(replace(run.record, max_cost=max_cost))
        if backend.is_remote and lists_code:
            # Every task was a cache hit at first, so no snapshot was taken, and an output has since been removed.
            with chdir(run.record.directory):
                snapshot = _snapshot(run, run.record.tasks, lookups.code, backend, notify)
            run.publish(replace(run.record, snapshot=snapshot))
        elif backend.is_remote and tasks and run.record.format == 1:
            upgrade_released_snapshot(run)
        if run.record.snapshot is None:
            warn_of_later_edits(run, kept, earlier_code)
        if lists_code:
            lookups.code.continue_from(earlier_code)
            lookups.code.write(run)
        _reset_statuses(run, tasks)
        clear_notices(run)
        _announce(run, tasks, backend, notify)
    return RunHandle(run, notify)


def _plan_on_chosen_card(request: JobRequest, backend: Backend, notify: Notify) -> PlannedJob:
    if len(request.gpus) <= 1 and not request.is_auto:
        gpu = next(iter(request.gpus), None)
    else:
        from .checking import choose_card

        gpu = choose_card(request, backend, notify)
    job = plan_spec(request, backend, gpu)
    for warning in job.warnings:
        notify(f"warning: {warning}")
    return job


def _sized(job: PlannedJob, notify: Notify, *, compares: bool) -> PlannedJob:
    if not job.backend.is_remote:
        return job
    from .sizing import size_lanes

    return size_lanes(job, notify, compares=compares)


def _snapshot(run: Run, tasks: Sequence[Task], code: Code, backend: Backend, notify: Notify) -> Snapshot:
    snapshot = take_snapshot(run, tasks, shares_files=backend.shares_files, notify=notify)
    code.move_to_snapshot(run, Path(snapshot.root), shares_files=backend.shares_files)
    return snapshot


def _new_record(request: JobRequest, job: PlannedJob, max_cost: float | None) -> RunRecord:
    plans = {id(planned.plan): planned.plan for planned in job.tasks}
    indices = {identity: index for index, identity in enumerate(plans)}
    lanes = {planned.task.lane for planned in job.tasks if planned.task.lane}
    versions = {name: version for lane in sorted(lanes) for name, version in lane_versions(lane).items()}
    return RunRecord(
        name=job.name,
        spec=str(request.spec.absolute()),
        directory=str(Path.cwd()),
        backend=job.backend.name,
        site=unstructure(job.backend.settings),
        created=time.time(),
        tasks=tuple(planned.task for planned in job.tasks),
        plans=tuple(plans.values()),
        plan_of={planned.task.id: indices[id(planned.plan)] for planned in job.tasks},
        prices=job.backend.prices,
        max_cost=max_cost,
        versions={"python": platform.python_version(), **versions},
    )


def _reset_statuses(run: Run, tasks: Sequence[PlannedTask]) -> None:
    """Marks the cache hits as done, and sets back to pending whatever an earlier submission left unfinished."""
    run.make_tasks_folder()
    started = run.touched_tasks()
    for planned in tasks:
        if planned.hit is not None:
            cache.record_hit(run, planned.task.id, planned.hit)
        elif planned.task.id in started:
            earlier = run.status(planned.task.id)
            kept = ("attempts", "seconds", "phases", "cost", "too_large", "key")
            run.set_status(planned.task.id, TaskStatus(**{name: getattr(earlier, name) for name in kept}))


def _announce(run: Run, tasks: Sequence[PlannedTask], backend: Backend, notify: Notify) -> None:
    cached = sum(planned.hit is not None for planned in tasks)
    notify(f"Run {run.id}: {len(tasks)} task{'s' * (len(tasks) != 1)}, {cached} cached")
    targets = [planned.plan.target for planned in tasks]
    # Tasks that ask for no GPU get a line only if no task asks for one.
    for target in dict.fromkeys([target for target in targets if target.on_gpu or target.cpu_fallback] or targets):
        notify(f"Runs on {target}" + ("" if target.on_gpu or target.cpu_fallback else " (no GPU was asked for)"))
    for line in notes_and_warnings(tasks, backend):
        notify(line)
