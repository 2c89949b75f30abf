"""Fills in the memory and CPUs of lanes on a remote backend, where the spec gives none.

A scheduler's defaults, often one CPU and a gigabyte or two, are too small for a lane. The request goes into the task's
`resources`, and so into the run's record, from which `resume` submits it again. No cache key covers it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

from ..backends import Backend
from ..base.errors import Refusal
from ..base.units import Size
from ..spec.schema import Options, Resources, Task
from .checking import check_tasks
from .planning import PlannedJob, PlannedTask, plan_tasks
from .requests import Notify

# The check's figure leaves out the worker's process, XLA's compiler and what the allocator keeps after use.
MEMORY_MARGIN = 0.5
_CPUS_PER_CARD = 4
_MOST_CPUS = 16


def size_lanes(job: PlannedJob, notify: Notify, *, compares: bool = True) -> PlannedJob:
    """The job with a request for each lane. With `compares`, it warns of a spec's own that is too low."""
    lanes = [planned for planned in job.tasks if planned.task.lane]
    if all(planned.hit for planned in lanes):
        return job
    # Cache hits get a request too, since `resume` runs one whose output has been lost.
    rehearsed = [planned for planned in lanes if compares or planned.task.options.resources.memory is None]
    verdicts = check_tasks(job, rehearsed, notify, advises=False)
    figures = {task_id: verdict.host_mib for task_id, verdict in verdicts.items() if verdict.host_mib}
    request = cache(partial(lane_request, can_give=partial(_can_give, job.backend)))
    # The tasks of a sweep go on sharing their options, on which planning and recording rely for their speed.
    options: dict[tuple[int, Resources], Options] = {}
    sized: dict[str, PlannedTask] = {}
    lines: list[str] = []
    for planned in lanes:
        task, figure = planned.task, _figure(planned.task, figures)
        resources = request(task.options.resources, figure)
        shared = options.setdefault((id(task.options), resources), replace(task.options, resources=resources))
        sized[task.id] = _replanned(replace(planned, task=replace(task, options=shared)), job.backend)
        if planned.hit is None and (warning := _warning(task.options.resources, resources, figure)):
            lines.append(f"warning: step {task.step}: {warning}")
    for line in dict.fromkeys(lines):
        notify(line)
    return replace(job, tasks=[sized.get(planned.task.id, planned) for planned in job.tasks])


def lane_request(asked: Resources, host_mib: int | None, can_give: Callable[[Resources], bool]) -> Resources:
    """What the spec leaves open is filled in, and lowered to what a node has. Memory comes first."""

    def first_possible(candidates: Iterable[Resources]) -> Resources:
        listed = list(candidates)
        return next(filter(can_give, listed), listed[0])

    resources = asked
    if asked.memory is None and host_mib is not None:
        wanted_gib = math.ceil(host_mib * (1 + MEMORY_MARGIN) / 1024)
        resources = first_possible(replace(asked, memory=Size(1024 * gib)) for gib in range(wanted_gib, 0, -1))
    if asked.cpus is None:
        wanted = min(_CPUS_PER_CARD * max(1, asked.gpu.count), _MOST_CPUS)
        resources = first_possible(replace(resources, cpus=cpus) for cpus in range(wanted, 0, -1))
    return resources


def _figure(task: Task, figures: Mapping[str, int]) -> int | None:
    """A task that merges shards is not rehearsed, and is taken to need as much as one of them."""
    return max((figures[task_id] for task_id in (task.id, *task.merges) if task_id in figures), default=None)


def _can_give(backend: Backend, resources: Resources) -> bool:
    try:
        backend.target(resources)
    except Refusal:
        return False
    return True


def _replanned(planned: PlannedTask, backend: Backend) -> PlannedTask:
    """A request for any card may lead to other nodes, and so to another card, once it names its memory."""
    if planned.hit or planned.unavailable or backend.target(planned.task.options.resources) == planned.plan.target:
        return planned
    return plan_tasks([planned.task], backend, None)[0]


def _warning(asked: Resources, given: Resources, host_mib: int | None) -> str | None:
    if given.memory is None:
        return "its host memory cannot be predicted, so it gets the site's default. Set resources.memory."
    if host_mib is None or given.memory.mib >= host_mib:
        return None
    if asked.memory is None:
        return f"it may take {host_mib} MiB of host memory, and asks for {given.memory}, as no node for it has more."
    return (
        f"it may take {host_mib} MiB of host memory, and resources.memory is {given.memory}. "
        "Raise that, or remove it to have it worked out."
    )
