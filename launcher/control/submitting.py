"""Planning a job, and submitting it as a new run.

`checking` and `sizing` are imported only where they are used: their thread pool would slow every start by a tenth.
"""

import platform
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..backends import Backend
from ..backends.registry import choose_backend
from ..base.scalars import by_its_look
from ..base.secrets import hide_likely_secrets
from ..base.typed import Plain, unstructure
from ..plugins import lane_versions
from ..rules.here import raise_refusals
from ..spec.command_line import fixed_settings, setting_words
from ..spec.schema import map_text
from ..spec.sweep import read_value
from ..spec.sweep_syntax import swept_values
from ..store.home import Home
from ..store.provenance import describe_submission
from ..store.records import RunRecord
from ..store.runs import Run
from .downloads import download_inputs
from .handle import RunHandle
from .notifying import notification_command, start_watcher
from .planning import PlannedJob, plan_spec
from .preflight import notes_and_warnings, require_prices, require_runnable
from .requests import JobRequest, Notify
from .starting import announce, reset_statuses, snapshot_with_code, with_plans


def plan(request: JobRequest, notify: Notify) -> PlannedJob:
    """What `submit` would do. A card that the backend lacks is a note here, and not an error."""
    job = _plan_on_chosen_card(request, choose_backend(request.on, notify), notify)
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
    tags: Sequence[str] = (),
    command_line: Sequence[str] = (),
    before_start: Callable[[], None] = lambda: None,
    notifies: bool = True,
) -> RunHandle:
    """Records a new run and starts its tasks, without waiting for them.

    By default a job is checked first if it has lanes on remote cards. Until `before_start` is called, an interruption
    leaves nothing behind. With `notifies`, the site file's `notify` command is called when the run ends.
    """
    backend, home = choose_backend(request.on, notify), Home.find()
    has_watcher = notifies and bool(notification_command())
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
        record = _new_record(request, job, max_cost, tags)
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
                record = replace(record, snapshot=snapshot_with_code(run, record.tasks, job.code, backend, notify))
            overrides = [*request.overrides, *setting_words(request.command)]
            record = replace(record, submitted=describe_submission(run, command_line, overrides, notify))
            job.code.write(run)
            reset_statuses(run, job.tasks)
            run.publish(record)
            until_recorded.close()
            announce(run, job.tasks, backend, notify)
    if has_watcher:
        start_watcher(run)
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
    if not job.backend.sizes_lanes:
        return job
    from .sizing import size_lanes

    return size_lanes(job, notify, compares=compares)


def _new_record(request: JobRequest, job: PlannedJob, max_cost: float | None, tags: Sequence[str]) -> RunRecord:
    lanes = {planned.task.lane for planned in job.tasks if planned.task.lane}
    versions = {name: version for lane in sorted(lanes) for name, version in lane_versions(lane).items()}
    record = RunRecord(
        name=job.name,
        spec=str(request.spec.absolute()) if request.spec else "the command line",
        directory=str(Path.cwd()),
        backend=job.backend.name,
        site=unstructure(job.backend.settings),
        created=time.time(),
        tasks=tuple(planned.task for planned in job.tasks),
        prices=job.backend.prices,
        max_cost=max_cost,
        versions={"python": platform.python_version(), **versions},
        tags=tuple(dict.fromkeys(map(hide_likely_secrets, (*job.tags, *tags)))),
        fixed=_fixed_values(request, job),
    )
    return with_plans(record, {planned.task.id: planned.plan for planned in job.tasks})


def _fixed_values(request: JobRequest, job: PlannedJob) -> dict[str, Plain]:
    """What the overrides and the command's words set, other than the sweep and whatever holds a secret."""
    values: dict[str, Plain] = {
        name: read_value(text, name)
        for name, _, text in (override.partition("=") for override in request.overrides)
        if name.partition(".")[0] not in ("sweep", "name", "tags") and not (request.multirun and swept_values(text))
    }
    swept = {key for planned in job.tasks for key in planned.task.point}
    values |= {name: text for name, text in fixed_settings(request.command).items() if name not in swept}
    shown = {name: value for name, value in values.items() if hide_likely_secrets(text := str(value)) == text}
    return {name: map_text(value, by_its_look) for name, value in shown.items()}
