"""The command line and environment of a child."""

import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

from ..base.errors import LaunchError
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
from ..software.containers import HELPERS, Access, Container, in_container, inherited_inside
from ..spec.schema import Task, fill_outputs
from ..store.digests import digest_of
from ..store.gathering import gather_folders, gather_in_run
from ..store.runs import Run
from ..store.runtimes import Runtimes
from .mounts import hub_folder, mounted_paths
from .processes import Parent, signal_when_orphaned
from .rendezvous import LOOPBACK, free_port, torchrun_defaults


@frozen
class Invocation:
    arguments: list[str]
    env: dict[str, str]
    directory: Path
    # The container that it runs in, with what that gets of this machine.
    container: Container | None = None
    access: Access | None = None

    def on_host(self, *, has_terminal: bool = False) -> tuple[list[str], dict[str, str]]:
        """The command line and environment to start. An earlier container of the same task is removed first."""
        if self.container is None or self.access is None:
            return self.arguments, self.env
        self.remove_container()
        return in_container(
            self.container, self.arguments, replace(self.access, env=self.env, has_terminal=has_terminal)
        )

    def remove_container(self) -> None:
        if self.container and self.access and self.access.name:
            from ..software.images import remove_container  # Most tasks have no image, and start sooner without it.

            remove_container(self.container, self.access.name)


def earlier_outputs(run: Run, task: Task) -> dict[str, Path]:
    """By task id, the folders that the task reads."""
    return {other: run.home.path / str(run.status(other).output) for other in (*task.inputs.values(), *task.merges)}


def build_invocation(
    run: Run,
    task: Task,
    plan: Plan,
    folder: Path,
    attempt: int,
    node: Shard | None = None,
    side_folder: Path | None = None,
) -> Invocation:
    """`folder` is where the task writes. A lane's call and reports go in `side_folder`, or else in the task's own."""
    task = gather_in_run(run, task).task
    outputs = earlier_outputs(run, task)
    folders = {step: outputs[task_id] for step, task_id in task.inputs.items()} | gather_folders(run, task)
    by_step = {step: str(path) for step, path in folders.items()} | {THIS_STEP: str(folder)}
    shard, node = task.shard or Shard(), node or Shard()
    filled = replace(plan, env=fill_outputs(plan.env, by_step))
    runtime = Runtimes.of_run(run).of(task)
    directory = Path(fill_outputs(runtime.directory, by_step) or run.directory)
    inherited = inherited_inside(os.environ) if runtime.container else os.environ
    env = runtime.activated(planned_environment(filled, {"PYTHONUNBUFFERED": "1", **inherited})) | {
        "LAUNCH_OUTPUT": str(folder),
        "LAUNCH_ATTEMPT": str(attempt),
        "LAUNCH_SHARD": str(shard.index),
        "LAUNCH_SHARDS": str(shard.count),
        "PWD": str(directory),
    }
    if python_path := run.python_path(env.get("PYTHONPATH", "")):
        env["PYTHONPATH"] = python_path
    if task.lane is None:
        if task.options.resources.nodes == 1:
            env = torchrun_defaults(Shard(), plan.target.device_count, LOOPBACK, str(free_port(LOOPBACK))) | env
        command = fill_outputs(task.command, by_step)
        if runtime.container is None:
            if not directory.is_dir():
                raise LaunchError(
                    f"cwd: there is no folder {directory}. Make it in an earlier step, or correct the path."
                )
            return Invocation(command, env, directory)
        env.setdefault("HF_HOME", str(hub_folder()))
        paths, name = mounted_paths(run, task, directory), f"launch-{run.id}-{digest_of(str(folder))[:12]}-{node.index}"
        access = Access(env=env, directory=directory, paths=paths, cards=plan.target.real_cards, name=name)
        return Invocation(command, env, run.directory, runtime.container, access)

    # On several nodes a second start with the cache has been seen to hang.
    if task.options.resources.nodes == 1:
        env.setdefault("JAX_COMPILATION_CACHE_DIR", str(run.home.compiled / cpu_kind()))
        env.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    side_folder = side_folder or run.task_folder(task.id)
    call = LaneCall(
        step=task.step,
        lane=task.lane,
        settings=task.settings,
        folders=by_step,
        output=str(folder),
        progress_file=str(side_folder / run.progress_file(task.id).name),
        attempt=attempt,
        parallel=task.options.resources.parallel,
        attention=plan.rewrites.get(LANE_ATTENTION, "xla"),
        kernels=plan.rewrites.get(LANE_KERNELS, "xla"),
        memory_bytes=plan.room_bytes(os.environ),
        too_large=run.status(task.id).too_large,
        usage_file=str(side_folder / run.usage_file(task.id).name),
        secrets=tuple(sorted(run.secrets)),
        shard=shard,
        node=node,
        merges=tuple(str(outputs[task_id]) for task_id in task.merges),
    )
    call_file = side_folder / f"call-{node.index}.json"
    write_json(call_file, call)
    return Invocation([*LANE_COMMAND, str(call_file)], env, run.directory)


def start_child(invocation: Invocation, output: int) -> subprocess.Popen[bytes]:
    arguments, env = invocation.on_host()
    return subprocess.Popen(
        arguments,
        env=env,
        cwd=invocation.directory,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=lambda: signal_when_orphaned(signal.SIGKILL),
    )


def end_child(parent: Parent, invocation: Invocation, grace: float) -> None:
    """Ends all the child's processes, also those in its container."""
    parent.end_descendants(grace, helpers=HELPERS if invocation.container else frozenset())
    invocation.remove_container()
