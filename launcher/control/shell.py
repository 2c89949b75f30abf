"""Opening a terminal with a task's environment, or on a fresh allocation. On an SSH host it runs as `shell JSON`."""

import json
import sys
from dataclasses import replace

from ..backends.backend import Backend, Terminal
from ..backends.registry import backend_of, build_backend, choose_backend
from ..base.errors import LaunchError
from ..base.typed import structure
from ..hardware.target import GpuRequest
from ..spec.schema import Resources, Task
from .handle import RunHandle
from .requests import Notify


def open_plain_shell(on: str | None, gpu: GpuRequest | None, notify: Notify) -> int:
    """Returns the shell's exit status, if it has not taken this process's place."""
    terminal = Terminal(resources=Resources(gpu=gpu or GpuRequest()))
    return choose_backend(on or "local", notify).open_terminal(terminal)


def open_task_shell(handle: RunHandle, name: str | None, on: str | None, gpu: GpuRequest | None, notify: Notify) -> int:
    """By default where the run's files are: here, or on its SSH host."""
    run, task = handle.run, _choose_task(handle, name)
    for need in task.required:
        if not handle.statuses[need].state.is_done:
            raise LaunchError(f"{task.id} needs {need}, which has no output. Open a shell for that one, or resume.")
    backend = choose_backend(on, notify) if on else None
    if backend is None:
        backend = choose_backend("local", notify) if handle.backend.shares_files else backend_of(run, notify)
    elif _place(backend) != _place(handle.backend):
        raise LaunchError(f"--on: {on} does not have the files of run {run.id}. Leave --on out, or run the spec there.")
    resources = task.options.resources.on_one_node()
    # Without an allocation, as on a login node, a shell on CPU is still of use.
    resources = replace(resources, gpu=gpu or resources.gpu, cpu_fallback=True)
    terminal = Terminal(resources=resources, home=str(run.home.path), run=run.id, task=task.id)
    return backend.open_terminal(terminal)


def _place(backend: Backend) -> object:
    """Equal for backends that see the same state folder."""
    return backend.shares_files or [getattr(backend.settings, key, None) for key in ("host", "folder", "volume")]


def _choose_task(handle: RunHandle, name: str | None) -> Task:
    """Of several, the only one that failed."""
    tasks = handle.select(name)
    failed = [task for task in tasks if handle.statuses[task.id].cause]
    if len(chosen := tasks if len(tasks) == 1 else failed) != 1:
        example = (failed or tasks)[0].id
        raise LaunchError(f"a shell is for one task. Name one, as in `launch shell {handle.run.id} {example}`.")
    return chosen[0]


if __name__ == "__main__":
    kind, settings, request = json.loads(sys.argv[1])
    try:
        far_backend = build_backend(kind, settings, kind, lambda line: print(line, file=sys.stderr))
        sys.exit(far_backend.open_terminal(structure(Terminal, request)))
    except (LaunchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
