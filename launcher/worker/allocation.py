"""What a backend has given a worker, and the plan that follows from it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from ..base.errors import LaunchError
from ..base.frozen import frozen_kw_only
from ..hardware.device import Device
from ..hardware.probes import probe
from ..hardware.target import ANY_CARD, choose_target
from ..rules.here import plan_here, task_software
from ..rules.plan import Plan
from ..spec.schema import Task
from ..store.runs import Run
from ..store.runtimes import Runtimes


@frozen_kw_only
class Allocation:
    # The cards, where the backend has already probed them.
    devices: Sequence[Device] | None = None
    # The task's plan for those cards, where the backend has already made it.
    plan: Plan | None = None
    # A scheduler chose the cards, and will start a new worker for a task that is left pending.
    is_remote: bool = False
    # When the worker must stop its child, on the clock of `time.monotonic`.
    deadline: float | None = None
    # Whether the file system has locks, with which two runs can share one task's work.
    has_locks: bool = True
    # A command prefix, such as srun, that runs a command once on each node and forwards SIGUSR1 to it.
    on_each_node: tuple[str, ...] = ()
    # Where the other nodes reach this one.
    address: str = ""


def plan_for(run: Run, task: Task, allocation: Allocation) -> Plan:
    if allocation.plan is not None:
        return allocation.plan
    resources = task.options.resources
    request, devices = resources.gpu, allocation.devices
    if devices is None:
        devices = probe(os.environ) if request.count else ()
    if allocation.is_remote and devices and len(request.matching(devices)) < request.count:
        # An H200 may come for an H100, and a cluster's name for a card need not be its driver's.
        request = replace(request, card=ANY_CARD)
    target = choose_target(request, devices, cpu_fallback=resources.cpu_fallback)
    if (runtime := Runtimes.of_run(run).of(task)).environment and not (runtime.environment / "bin/python").exists():
        raise LaunchError(f"its environment {runtime.environment} has no Python. `launch resume` builds it again.")
    return plan_here(task.options, target, task_software(task, target, os.environ, runtime), os.environ)
