"""Runs the child of a multi-node task on one of its nodes: `node HOME RUN TASK FOLDER ADDRESS PORT`."""

import os
import signal
import sys
from pathlib import Path

from ..base.errors import LaunchError, Refusal
from ..lane import Shard
from ..rules.here import raise_refusals
from ..store.runs import Run
from .allocation import Allocation, plan_for
from .invocation import build_invocation, end_child, start_child
from .processes import Parent
from .rendezvous import free_port, past_proxies, rendezvous

INDEX_VARIABLE = "SLURM_PROCID"


def node_command(run: Run, task_id: str, folder: Path, address: str) -> list[str]:
    port = free_port(address)
    return [sys.executable, "-P", "-m", __name__, str(run.home.path), run.id, task_id, str(folder), address, str(port)]


def main(home: str, run_id: str, task_id: str, folder: str, address: str, port: str) -> int:
    parent, run = Parent(), Run.at(home, run_id)
    signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    task, status = run.placed_task(task_id), run.status(task_id)
    node = Shard(int(os.environ[INDEX_VARIABLE]), task.options.resources.nodes)
    plan = plan_for(run, task, Allocation(is_remote=True))
    raise_refusals(plan, f"node {node.index}")
    if status.plan is not None and plan.rewrites != status.plan.rewrites:
        raise Refusal(f"node {node.index} has {plan.target}, and the first has {status.plan.target}. Name one card.")
    invocation = build_invocation(run, task, plan, Path(folder), status.attempts, node)
    variables = rendezvous(node, plan.target.device_count, address, port)
    invocation.env.update({name: value for name, value in variables.items() if name not in task.options.env})
    invocation.env.update(past_proxies(address, invocation.env))
    child = start_child(invocation, sys.stdout.fileno())
    while child.pid not in parent.exited and parent.stop_signal is None:
        parent.wait(None)
    end_child(parent, invocation, task.options.resources.grace.seconds)
    child.returncode = parent.exited.get(child.pid, -signal.SIGKILL)
    # srun kills all nodes when one fails. After a stop signal they may still be saving, so this one exits with 0.
    return 0 if parent.stop_signal else child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (LaunchError, OSError) as error:
        sys.exit(f"error: {error}")
