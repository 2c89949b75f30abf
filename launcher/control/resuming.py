"""Resuming a run: what is kept of it, what has to be brought up to date, and what the user has asked to change."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from ..backends import Backend, is_claimed
from ..backends.registry import backend_of
from ..base.errors import LaunchError
from ..base.frozen import frozen_kw_only
from ..spec.schema import Task
from ..store.code import Code, code_of_released_snapshot, learn_results
from ..store.costs import is_spent, money, total_cost
from ..store.digests import Digests
from ..store.history import forget_listing
from ..store.key_changes import name_some
from ..store.notices import clear_notices, note_cancel
from ..store.outputs import damage
from ..store.project import Project, TooManyFiles
from ..store.provenance import describe_submission
from ..store.records import TaskStatus
from ..store.runs import Run
from ..store.runtimes import Runtimes, with_environments
from ..store.snapshot import replacing_snapshot, upgrade_launcher
from .changed_options import change_options
from .downloads import download_inputs
from .handle import RunHandle
from .lookups import Lookups
from .notifying import forget_notification, notification_command, start_watcher
from .planning import PlannedTask, plan_tasks
from .preflight import require_prices, require_runnable
from .requests import Notify
from .starting import announce, reset_statuses, snapshot_with_code, with_plans


@frozen_kw_only
class ResumeRequest:
    # Of `resources` and `retry`.
    overrides: Sequence[str] = ()
    # Whether to go on from the checkpoints with the code as it is today.
    takes_code: bool = False
    max_cost: float | None = None
    command_line: Sequence[str] = ()


def resume(run: Run, request: ResumeRequest, notify: Notify) -> RunHandle:
    """Starts what a run has left unfinished, and does not wait for it."""
    backend, directory = backend_of(run, notify), Path(run.record.directory)
    if request.takes_code and not directory.is_dir():
        raise LaunchError(f"--code: run {run.id} was started in {directory}, which is gone. Resume it without --code.")
    with chdir(directory) if directory.is_dir() else nullcontext():
        has_watcher = bool(notification_command())
        with _staying_cancelled_on_error(run), backend.submitting(run), run.home.locked():
            tasks = _prepare(run, backend, request, notify)
        if has_watcher and tasks:
            start_watcher(run)
    return RunHandle(run, notify)


def _prepare(run: Run, backend: Backend, request: ResumeRequest, notify: Notify) -> list[PlannedTask]:
    """Makes the run's records ready for the backend, and returns the tasks that are left."""
    statuses = {task_id: run.status(task_id) for task_id in run.tasks}
    kept = kept_tasks(run, statuses, shares_files=backend.shares_files)
    unfinished = [task for task in run.record.tasks if task.id not in kept]
    remaining, changed_options = change_options(run.record.tasks, unfinished, request.overrides)
    # Without a snapshot, what is left runs today's code, with today's requirements.
    if lists_code := bool(remaining) and (run.record.snapshot is None or request.takes_code):
        remaining = with_environments(remaining, run.home)
        changed_options += _changed_requirements(run, remaining)
    runtimes = Runtimes(run.home, backend.engine) if lists_code else Runtimes.of_run(run)
    renewed = {task.id: task for task in remaining}
    if backend.shares_files:
        runtimes.prepare(remaining, notify)
    lookups, earlier_code = Lookups(run.home, run.record.directory, run.record.tasks, backend, kept), Code.read(run)
    if lists_code:
        learn_results(run)
        lookups.list_code([renewed.get(task.id, task) for task in run.record.tasks])
    # The project's files may have changed since the snapshot, so a remote task's key is left to its worker.
    tasks = plan_tasks(
        remaining, backend, None if backend.is_remote or run.record.snapshot else lookups, runtimes=runtimes
    )
    require_runnable(tasks, backend)
    if request.max_cost is not None or (changed_options and run.record.max_cost is not None):
        require_prices(tasks, run.record.prices)
    _set_budget(run, tasks, statuses, request.max_cost)
    download_inputs(tasks, backend)
    if backend.is_remote and lists_code:
        # If every task was a cache hit at first, no snapshot was taken, and an output has since been removed.
        with replacing_snapshot(run) if run.record.snapshot else nullcontext():
            snapshot = snapshot_with_code(run, run.record.tasks, lookups.code, backend, notify)
        run.publish(replace(run.record, snapshot=snapshot))
    elif backend.is_remote and tasks and run.record.format == 1:
        _upgrade_released_snapshot(run)
    if run.record.snapshot is None:
        _warn_of_later_edits(run, kept, earlier_code)
    if lists_code:
        lookups.code.continue_from(earlier_code)
        lookups.code.write(run)
    edited = lookups.code.differences_from(earlier_code) if lists_code else []
    if tasks and (request.takes_code or changed_options or edited):
        _record_changes(run, tasks, request, changed_options, edited, notify)
    elif request.takes_code or request.overrides:
        notify(f"note: {'the overrides change nothing' if tasks else 'no task is left to run'}.")
    elif any(resume.continued for resume in run.record.resumes[-1:]):
        *earlier, last = run.record.resumes
        continued = tuple(task_id for task_id in _continued_lanes(run, tasks, notify) if task_id in last.continued)
        run.publish(replace(run.record, resumes=(*earlier, replace(last, continued=continued))))
    reset_statuses(run, tasks)
    clear_notices(run)
    if tasks:
        forget_listing(run)
        forget_notification(run)
    announce(run, tasks, backend, notify)
    return tasks


def _changed_requirements(run: Run, tasks: Sequence[Task]) -> list[str]:
    steps = dict.fromkeys(task.step for task in tasks if task.environment != run.tasks[task.id].environment)
    return [f"steps.{step}.requirements: they have changed" for step in steps]


def _set_budget(
    run: Run, tasks: Sequence[PlannedTask], statuses: Mapping[str, TaskStatus], max_cost: float | None
) -> None:
    """Raises if the budget, the new one or else the run's own, is spent."""
    if tasks and is_spent(run.record.max_cost if max_cost is None else max_cost, statuses.values()):
        spent = money(total_cost(statuses.values()))
        raise LaunchError(f"run {run.id} has cost {spent}, which is its budget. Pass a higher --max-cost.")
    if max_cost is not None:
        run.publish(replace(run.record, max_cost=max_cost))


def _record_changes(
    run: Run,
    tasks: Sequence[PlannedTask],
    request: ResumeRequest,
    changed_options: Sequence[str],
    edited: Sequence[str],
    notify: Notify,
) -> None:
    record, changed = run.record, {planned.task.id: planned for planned in tasks}
    if request.takes_code and not edited:
        edited = _written_since_submission(run)
    resumed = replace(
        describe_submission(run, request.command_line, request.overrides, notify),
        takes_code=request.takes_code,
        changed_files=tuple(edited),
        changed_options=tuple(changed_options),
        # Without --code, an edit makes a lane start afresh, whatever else is changed.
        continued=() if edited and not request.takes_code else tuple(_continued_lanes(run, tasks, notify)),
    )
    for line in (*changed_options, *([f"{name_some(edited)} changed"] if edited else [])):
        notify(f"Resuming with a change: {line}")
    all_tasks = tuple(changed[task.id].task if task.id in changed else task for task in record.tasks)
    plans = {task_id: record.plans[index] for task_id, index in record.plan_of.items()}
    plans |= {task_id: planned.plan for task_id, planned in changed.items()}
    run.publish(with_plans(replace(record, tasks=all_tasks, resumes=(*record.resumes, resumed)), plans))


def _written_since_submission(run: Run) -> list[str]:
    """The project's files that are newer than the code that ran. The code of an uncached command has no hashes."""
    record, project = run.record, Project(Path(run.record.directory), run.home)
    since = max([record.created, *(resume.time for resume in record.resumes if resume.takes_code)])
    with suppress(TooManyFiles):
        return [path.removeprefix(f"{project.root}/") for path in Digests(run.home).written_since(project.files, since)]
    return []


def _continued_lanes(run: Run, tasks: Sequence[PlannedTask], notify: Notify) -> Iterator[str]:
    """The ids of the lanes' tasks whose data has not changed. A checkpoint of other data would mix the two."""
    digests = Digests(run.home)
    for task in (planned.task for planned in tasks if planned.task.lane):
        if not (written := digests.written_since(task.files, run.record.created)):
            yield task.id
        elif run.status(task.id).attempts:
            notify(f"warning: {name_some(written)} changed, so {task.id} may have to start afresh.")


@contextmanager
def _staying_cancelled_on_error(run: Run) -> Iterator[None]:
    """A backend can still refuse after the run's records have been made ready for it."""
    was_cancelled, has_started = run.cancel_request.exists(), False
    try:
        yield
        has_started = True
    finally:
        if was_cancelled and not has_started and not is_claimed(run):
            note_cancel(run)


def kept_tasks(run: Run, statuses: Mapping[str, TaskStatus], *, shares_files: bool) -> dict[str, TaskStatus]:
    """Those whose output is whole, and that need only such tasks: when a task runs again, so do all after it."""
    kept: dict[str, TaskStatus] = {}
    for task in run.record.tasks:
        status = statuses[task.id]
        if status.output and all(need in kept for need in task.needs) and not (shares_files and damage(run, status)):
            kept[task.id] = status
    return kept


def _warn_of_later_edits(run: Run, kept: Mapping[str, TaskStatus], earlier_code: Code) -> None:
    """A local resume runs today's files. The results that it keeps were made from earlier ones, and must say so."""
    # The first release made no such list.
    digests, is_code_lost = Digests(run.home), run.record.format > 1 and Code.stored(run) is None
    for task_id, status in kept.items():
        edited = earlier_code.edited(task_id, run.home)
        edited += digests.written_since(run.tasks[task_id].files, status.finished or run.record.created)
        names = list(dict.fromkeys(name.removeprefix(f"{run.record.directory}/") for name in edited))
        warning = f"this result was made before {name_some(names)} changed. `launch run` makes it from today's files."
        if is_code_lost:
            warning = "the list of this run's code is lost, so this result may be of earlier code. `launch run` checks."
        if (names or is_code_lost) and warning not in status.warnings:
            run.set_status(task_id, replace(status, warnings=(*status.warnings, warning)))


def _upgrade_released_snapshot(run: Run) -> None:
    """For a remote run of the first release, whose jobs would otherwise run that release's launcher."""
    upgrade_launcher(run)
    code_of_released_snapshot(run).write(run)
