"""Settling what a task's `${outputs:...}` and `${best:...}` stand for, once the points that they gather have ended."""

import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..base.errors import LaunchError, suggest
from ..base.files import write_json
from ..base.frozen import frozen
from ..spec.gathers import Gather, as_written
from ..spec.schema import Task
from ..spec.tree import flatten
from .key_changes import name_some
from .metrics import is_number
from .records import Pick, TaskStatus
from .runs import Run

INDEX_FILE = "index.json"

_DID_NOT_SUCCEED = "did not succeed"


@frozen
class Gathered:
    # The task as it reads: each winner is among its `inputs`, its `gathers` are the `outputs` with their finished
    # tasks, and its `needs` have no gathered task that it does not read.
    task: Task
    picks: dict[str, Pick]
    warnings: tuple[str, ...]

    def note_in(self, status: TaskStatus) -> TaskStatus:
        return replace(status, picks=self.picks, warnings=(*status.warnings, *self.warnings))


def gather_in_run(run: Run, task: Task) -> Gathered:
    needs = task.needs if task.gathers else ()
    return gather(task, run.tasks, {need: run.status(need) for need in needs})


def gather(task: Task, tasks: Mapping[str, Task], statuses: Mapping[str, TaskStatus]) -> Gathered:
    """A point that has not succeeded is left out, with a warning. Raises `LaunchError` if nothing is left."""
    if not task.gathers:
        return Gathered(task, {}, ())
    inputs, outputs, picks, warnings = dict(task.inputs), {}, {}, []
    for name, each in task.gathers.items():
        if each.metric is None:
            outputs[name] = replace(each, tasks=tuple(other for other in each.tasks if statuses[other].state.is_done))
            left_out = {other: _DID_NOT_SUCCEED for other in each.tasks if not statuses[other].state.is_done}
            if not outputs[name].tasks:
                raise LaunchError(f"{as_written(name)} has nothing to gather: {_describe(left_out, tasks)}.")
        else:
            picks[name], left_out = _pick(name, each, tasks, statuses)
            inputs[name] = picks[name].task
        if left_out:
            counts = f"{len(left_out)} of {len(each.tasks)} points"
            warnings.append(f"{as_written(name)} leaves out {counts}: {_describe(left_out, tasks)}.")
    read = dict.fromkeys([*(other for each in outputs.values() for other in each.tasks), *inputs.values()])
    needs = tuple(dict.fromkeys([*read, *task.required]))
    return Gathered(replace(task, inputs=inputs, gathers=outputs, needs=needs, optional_needs=0), picks, (*warnings,))


class _Candidate(NamedTuple):
    task: str
    scored_by: str


def _pick(
    name: str, wanted: Gather, tasks: Mapping[str, Task], statuses: Mapping[str, TaskStatus]
) -> tuple[Pick, dict[str, str]]:
    """The winner, and by task id why others were left out. Of equals, the first in the sweep wins."""
    metric, groups = str(wanted.metric), defaultdict(list)
    for candidate in map(_Candidate, wanted.tasks, wanted.scored_by):
        point = tasks[candidate.task].point | tasks[candidate.scored_by].point
        shared = {key: value for key, value in point.items() if key not in wanted.mean_over}
        groups[repr(sorted(shared.items())) if wanted.mean_over else candidate].append((candidate, shared))
    found, left_out = [], dict[str, str]()
    for members in groups.values():
        scores = {candidate.scored_by: _score(candidate, metric, statuses) for candidate, _ in members}
        # A mean over the seeds that did not diverge would favour the least stable setting.
        if any(isinstance(score, str) for score in scores.values()):
            other = "would be averaged with one that is left out"
            left_out |= {scorer: score if isinstance(score, str) else other for scorer, score in scores.items()}
        else:
            first, point = members[0]
            found.append(Pick(task=first.task, point=point, value=sum(map(float, scores.values())) / len(scores)))
    if not found:
        reported = {name for scorer in wanted.scored_by for name in flatten(statuses[scorer].metrics)}
        fix = suggest(metric, sorted(reported)) if reported else "Have the step write it into ${output}/metrics.json."
        problem = f"{as_written(name)} has nothing to pick from: {_describe(left_out, tasks)}."
        raise LaunchError(problem if metric in reported else f"{problem} {fix}")
    return (max if wanted.maximizes else min)(found, key=lambda pick: pick.value), left_out


def _score(candidate: _Candidate, metric: str, statuses: Mapping[str, TaskStatus]) -> float | str:
    """The metric's value, or why there is none."""
    if not all(statuses[task_id].state.is_done for task_id in candidate):
        return _DID_NOT_SUCCEED
    if (value := flatten(statuses[candidate.scored_by].metrics).get(metric)) is None:
        return f"reported no {metric}"
    return value if is_number(value) else f"reported a {metric} that is not a finite number"


def _describe(left_out: Mapping[str, str], tasks: Mapping[str, Task]) -> str:
    labels_by_reason = defaultdict(list)
    for task_id, reason in left_out.items():
        labels_by_reason[reason].append(tasks[task_id].label)
    return "; ".join(f"{name_some(labels)} {reason}" for reason, labels in labels_by_reason.items())


def outputs_read(task: Task) -> list[str]:
    """The ids of the tasks whose outputs a gathered task reads."""
    return [*task.inputs.values(), *task.merges, *(other for each in task.gathers.values() for other in each.tasks)]


def gather_folders(run: Run, task: Task) -> dict[str, Path]:
    """By name, the folder that each `${outputs:...}` of a gathered task stands for."""
    folder = run.task_folder(task.id)
    return {name: folder / f"gathered-{number}" for number, name in enumerate(task.gathers)}


def write_gather_folders(run: Run, task: Task) -> None:
    for name, folder in gather_folders(run, task).items():
        _write_folder(run, folder, task.gathers[name].tasks)


def _write_folder(run: Run, folder: Path, task_ids: Sequence[str]) -> None:
    """A link to each output, under its task's id, and the index of them all."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    index = []
    for task_id in task_ids:
        status = run.status(task_id)
        output = run.home.path / str(status.output)
        (folder / task_id).symlink_to(os.path.relpath(output.resolve(), folder.resolve()))
        index.append({"point": run.tasks[task_id].point, "output": str(output), "metrics": status.metrics})
    write_json(folder / INDEX_FILE, index)
