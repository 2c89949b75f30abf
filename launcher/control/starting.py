"""What a new run and a resume both do between planning their tasks and handing them to the backend."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..backends import Backend
from ..rules.plan import Plan
from ..spec.schema import Task
from ..store import cache
from ..store.code import Code
from ..store.records import RunRecord, Snapshot, TaskStatus
from ..store.runs import Run
from .planning import PlannedTask
from .preflight import notes_and_warnings
from .requests import Notify


def with_plans(record: RunRecord, plans: Mapping[str, Plan]) -> RunRecord:
    """The record with these plans by task id, each distinct one stored once."""
    distinct = {id(plan): plan for plan in plans.values()}
    indices = {identity: index for index, identity in enumerate(distinct)}
    plan_of = {task_id: indices[id(plan)] for task_id, plan in plans.items()}
    return replace(record, plans=tuple(distinct.values()), plan_of=plan_of)


def snapshot_with_code(run: Run, tasks: Sequence[Task], code: Code, backend: Backend, notify: Notify) -> Snapshot:
    from ..store.snapshot import take_snapshot  # A local run starts sooner without it.

    snapshot = take_snapshot(run, tasks, shares_files=backend.shares_files, notify=notify)
    code.move_to_snapshot(run, Path(snapshot.root), shares_files=backend.shares_files)
    return snapshot


def reset_statuses(run: Run, tasks: Sequence[PlannedTask]) -> None:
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


def announce(run: Run, tasks: Sequence[PlannedTask], backend: Backend, notify: Notify) -> None:
    cached = sum(planned.hit is not None for planned in tasks)
    notify(f"Run {run.id}: {len(tasks)} task{'s' * (len(tasks) != 1)}, {cached} cached")
    targets = [planned.plan.target for planned in tasks]
    # Tasks that ask for no GPU get a line only if no task asks for one.
    for target in dict.fromkeys([target for target in targets if target.on_gpu or target.cpu_fallback] or targets):
        notify(f"Runs on {target}" + ("" if target.on_gpu or target.cpu_fallback else " (no GPU was asked for)"))
    for line in notes_and_warnings(tasks, backend):
        notify(line)
