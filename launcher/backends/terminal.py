"""Becoming a shell with a task's environment, on the machine that has its cards. As a program: `terminal JSON`."""

import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NoReturn

from ..base.errors import LaunchError
from ..base.typed import structure
from ..child.environment import planned_environment
from ..hardware.device import Device
from ..hardware.probes import probe
from ..hardware.target import GpuRequest
from ..rules.here import plan_command, raise_refusals
from ..spec.schema import Options
from ..store.runs import Run
from ..store.runtimes import Runtimes
from ..store.unfinished import unfinished_output
from ..worker.allocation import Allocation, plan_for
from ..worker.invocation import Invocation, build_invocation
from .backend import Terminal
from .gpus import claim_gpus

type Notify = Callable[[str], None]

# The user's start-up files would change PATH and more, and the point is to have the task's. An image may lack bash.
_SHELL = ["sh", "-c", 'export PS1="$0"; command -v bash >/dev/null && exec bash --norc; exec sh']
_SECONDS_BETWEEN_CLAIMS = 0.5


def become_shell(terminal: Terminal, notify: Notify, *, is_allocated: bool) -> NoReturn:
    """With `is_allocated`, a scheduler has given this process its cards. Otherwise it waits for them here."""
    gpu = terminal.resources.gpu
    devices = probe(os.environ) if gpu.count else ()
    if not is_allocated and 0 < gpu.count <= len(gpu.matching(devices)):
        devices = _claim(gpu, devices, notify)
    if terminal.run is None:
        invocation = _plain_invocation(terminal, devices, notify, is_allocated=is_allocated)
    else:
        invocation = _task_invocation(terminal, Allocation(devices=devices, is_remote=is_allocated), notify)
    prompt = f"({terminal.task or 'launch'}) $ "
    arguments, env = replace(invocation, arguments=[*_SHELL, prompt]).on_host(has_terminal=os.isatty(0))
    # Python ignores the first two, and a script that started us in the background the others. The shell would too.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    os.chdir(invocation.directory)
    os.execvpe(arguments[0], arguments, env)


def _claim(gpu: GpuRequest, devices: Sequence[Device], notify: Notify) -> tuple[Device, ...]:
    """The shell inherits the locks, so the cards are its own until it ends."""
    if (claimed := claim_gpus(gpu, devices)) is None:
        notify(f"Waiting for {gpu}, which other tasks are using. Pass --gpu none to do without.")
    while claimed is None:
        time.sleep(_SECONDS_BETWEEN_CLAIMS)
        claimed = claim_gpus(gpu, devices)
    for lock in chain.from_iterable(claimed.values()):
        with lock:
            os.set_inheritable(os.dup(lock.fileno()), True)
    return tuple(claimed)


def _plain_invocation(
    terminal: Terminal, devices: Sequence[Device], notify: Notify, *, is_allocated: bool
) -> Invocation:
    """As `launch exec` would run a shell. With no card named, none is claimed and none is hidden."""
    gpu = terminal.resources.gpu
    # A cluster's name for a card need not be its driver's.
    named = gpu if gpu.count and (gpu.matching(devices) or not is_allocated) else None
    plan = plan_command(["sh"], Options(), named, os.environ, devices=devices if gpu.count else None)
    raise_refusals(plan, "the shell")
    notify(f"A shell on {os.uname().nodename}, with {plan.target}")
    return Invocation([], planned_environment(plan, os.environ), Path.cwd())


def _task_invocation(terminal: Terminal, allocation: Allocation, notify: Notify) -> Invocation:
    run = Run.at(terminal.home, str(terminal.run))
    task = run.placed_task(str(terminal.task))
    task, status = replace(task, options=replace(task.options, resources=terminal.resources)), run.status(task.id)
    if run.record.snapshot:
        run.enter()
    for name in (name for name in task.options.secrets if not os.environ.get(name)):
        notify(f"warning: the secret {name} is not set, so the shell does not have it.")
    Runtimes.of_run(run).prepare([task], notify)
    plan = plan_for(run, task, allocation)
    for reason in (*plan.refusals, *plan.warnings):
        notify(f"warning: {reason.why} (rule {reason.id})")
    # Nothing that is done in the shell may pass for the task's own work, or get into the cache.
    scratch = run.task_folder(task.id) / "shell"
    (output := scratch / "output").mkdir(parents=True, exist_ok=True)
    invocation = build_invocation(run, task, plan, output, status.attempts + 1, side_folder=scratch)
    notify(f"A shell for {task.id} of run {run.id} on {os.uname().nodename}, with {plan.target}")
    notify(f"$LAUNCH_OUTPUT is {output}, which no task reads.")
    if partial := unfinished_output(run, task.id, status):
        notify(f"What the task had written is in {partial}.")
    notify("Its command is:")
    # It is printed as it is, line breaks and all, so that it can be pasted.
    print(f"  {shlex.join(invocation.arguments)}", file=sys.stderr, flush=True)
    return invocation


if __name__ == "__main__":
    try:
        become_shell(
            structure(Terminal, json.loads(sys.argv[1])), lambda line: print(line, file=sys.stderr), is_allocated=True
        )
    except (LaunchError, OSError) as error:
        sys.exit(f"error: {error}")
