"""The command line and environment of a child."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..child.environment import planned_environment
from ..child.protocol import LaneCall
from ..lane import Shard
from ..rules.here import LANE_COMMAND
from ..rules.plan import Plan
from ..spec.schema import Task, fill_outputs
from ..store.files import write_json
from ..store.runs import Run
from ..typed import unstructure


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    env: dict[str, str]


def build_invocation(
    run: Run, task: Task, plan: Plan, outputs: Mapping[str, Path], folder: Path, attempt: int
) -> Invocation:
    """`outputs` holds the folders of earlier tasks by id, and `folder` is where this one writes."""
    by_step = {step: str(outputs[task_id]) for step, task_id in task.inputs.items()}
    shard = task.shard or Shard()
    filled = replace(plan, env=fill_outputs(plan.env, by_step))
    env = planned_environment(filled, {"PYTHONUNBUFFERED": "1", **os.environ}) | {
        "LAUNCH_OUTPUT": str(folder),
        "LAUNCH_ATTEMPT": str(attempt),
        "LAUNCH_SHARD": str(shard.index),
        "LAUNCH_SHARDS": str(shard.count),
    }
    if task.lane is None:
        return Invocation(fill_outputs(task.command, by_step), env)

    call = LaneCall(
        step=task.step,
        lane=task.lane,
        settings=fill_outputs(task.settings, by_step),
        output=str(folder),
        progress_file=str(run.progress_file(task.id)),
        attempt=attempt,
        parallel=task.options.resources.parallel,
        shard=shard,
        merges=tuple(str(outputs[task_id]) for task_id in task.merges),
    )
    call_file = run.task_folder(task.id) / "call.json"
    write_json(call_file, unstructure(call))
    return Invocation([*LANE_COMMAND, str(call_file)], env)
