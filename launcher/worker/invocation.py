"""The command line and environment of a child."""

import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

from ..base.files import write_json
from ..base.frozen import frozen
from ..base.typed import THIS_STEP
from ..child.environment import planned_environment
from ..hardware.host import cpu_kind
from ..lane import Shard
from ..protocol import LaneCall
from ..rules.here import LANE_COMMAND
from ..rules.plan import Plan
from ..rules.rule import LANE_ATTENTION, LANE_KERNELS
from ..spec.schema import Task, fill_outputs
from ..store.gathering import gather_folders, gather_in_run
from ..store.runs import Run
from .processes import signal_when_orphaned
from .rendezvous import LOOPBACK, free_port, torchrun_defaults


@frozen
class Invocation:
    arguments: list[str]
    env: dict[str, str]
    directory: Path


def earlier_outputs(run: Run, task: Task) -> dict[str, Path]:
    """By task id, the folders that the task reads."""
    return {other: run.home.path / str(run.status(other).output) for other in (*task.inputs.values(), *task.merges)}


def build_invocation(
    run: Run, task: Task, plan: Plan, folder: Path, attempt: int, node: Shard | None = None
) -> Invocation:
    """`folder` is where the task writes."""
    task = gather_in_run(run, task).task
    outputs = earlier_outputs(run, task)
    folders = {step: outputs[task_id] for step, task_id in task.inputs.items()} | gather_folders(run, task)
    by_step = {step: str(path) for step, path in folders.items()} | {THIS_STEP: str(folder)}
    shard, node = task.shard or Shard(), node or Shard()
    filled = replace(plan, env=fill_outputs(plan.env, by_step))
    env = planned_environment(filled, {"PYTHONUNBUFFERED": "1", **os.environ}) | {
        "LAUNCH_OUTPUT": str(folder),
        "LAUNCH_ATTEMPT": str(attempt),
        "LAUNCH_SHARD": str(shard.index),
        "LAUNCH_SHARDS": str(shard.count),
        "PWD": str(run.directory),
    }
    if python_path := run.python_path(env.get("PYTHONPATH", "")):
        env["PYTHONPATH"] = python_path
    if task.lane is None:
        if task.options.resources.nodes == 1:
            env = torchrun_defaults(Shard(), plan.target.device_count, LOOPBACK, str(free_port(LOOPBACK))) | env
        return Invocation(fill_outputs(task.command, by_step), env, run.directory)

    # On several nodes a second start with the cache has been seen to hang.
    if task.options.resources.nodes == 1:
        env.setdefault("JAX_COMPILATION_CACHE_DIR", str(run.home.compiled / cpu_kind()))
        env.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    call = LaneCall(
        step=task.step,
        lane=task.lane,
        settings=task.settings,
        folders=by_step,
        output=str(folder),
        progress_file=str(run.progress_file(task.id)),
        attempt=attempt,
        parallel=task.options.resources.parallel,
        attention=plan.rewrites.get(LANE_ATTENTION, "xla"),
        kernels=plan.rewrites.get(LANE_KERNELS, "xla"),
        memory_bytes=plan.room_bytes(os.environ),
        too_large=run.status(task.id).too_large,
        usage_file=str(run.usage_file(task.id)),
        secrets=tuple(sorted(run.secrets)),
        shard=shard,
        node=node,
        merges=tuple(str(outputs[task_id]) for task_id in task.merges),
    )
    call_file = run.task_folder(task.id) / f"call-{node.index}.json"
    write_json(call_file, call)
    return Invocation([*LANE_COMMAND, str(call_file)], env, run.directory)


def start_child(invocation: Invocation, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        invocation.arguments,
        env=invocation.env,
        cwd=invocation.directory,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=lambda: signal_when_orphaned(signal.SIGKILL),
    )
