"""The command line and environment of a child."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..child import hooks
from ..child.protocol import LaneCall
from ..hardware.nvidia import MASK_VARIABLE
from ..lane import Shard
from ..rules.engine import Plan
from ..spec.schema import Task, fill_outputs
from ..store.files import write_json
from ..store.runs import Run
from ..typed import unstructure

_HOOKS = str(Path(hooks.__file__).parent)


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
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **fill_outputs(plan.env, by_step)}
    env |= {
        "LAUNCH_OUTPUT": str(folder),
        "LAUNCH_ATTEMPT": str(attempt),
        "LAUNCH_SHARD": str(shard.index),
        "LAUNCH_SHARDS": str(shard.count),
        "LAUNCH_REWRITES": json.dumps(plan.rewrites),
        MASK_VARIABLE: ",".join(str(card.selector) for card in plan.target.cards if plan.target.on_gpu),
    }
    if plan.target.on_gpu:
        # The indices are nvidia-smi's, and CUDA's default order can differ.
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if plan.rewrites:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [_HOOKS, env.get("PYTHONPATH")]))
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
    # -P keeps the working directory's modules from shadowing ours.
    return Invocation([sys.executable, "-P", "-m", "launcher.child", str(call_file)], env)
