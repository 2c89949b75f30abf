"""Runs the child of a multi-node task on one of its nodes: `node HOME RUN TASK FOLDER ADDRESS PORT`."""

import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from ..base.errors import LaunchError, Refusal
from ..lane import Shard
from ..rules.here import raise_refusals
from ..store.runs import Run
from .allocation import Allocation, plan_for
from .invocation import build_invocation, start_child
from .processes import Parent

INDEX_VARIABLE = "SLURM_PROCID"


def node_command(run: Run, task_id: str, folder: Path, address: str) -> list[str]:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as free:
        free.bind(("::1" if ":" in address else "127.0.0.1", 0))
        port = free.getsockname()[1]
    return [sys.executable, "-P", "-m", __name__, str(run.home.path), run.id, task_id, str(folder), address, str(port)]


def rendezvous(node: Shard, devices: int, address: str, port: str) -> dict[str, str]:
    """The variables by which JAX, PyTorch and torchrun find the other nodes. A node's one process has all its cards."""
    index, count = str(node.index), str(node.count)
    torch = {"MASTER_ADDR": address, "MASTER_PORT": port, "NODE_RANK": index, "NNODES": count}
    return {
        "JAX_COORDINATOR_ADDRESS": f"{address}:{port}",
        **({"JAX_COORDINATOR_BIND_ADDRESS": f"{address}:{port}"} if address.startswith("127.") else {}),
        "JAX_NUM_PROCESSES": count,
        "JAX_PROCESS_ID": index,
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(devices))),
        **torch,
        "WORLD_SIZE": count,
        "RANK": index,
        "LOCAL_RANK": "0",
        # torchrun's defaults.
        **{f"PET_{name}": value for name, value in torch.items()},
        "PET_NPROC_PER_NODE": str(devices),
    }


def past_proxies(address: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Exempts the coordinator from any proxy. JAX reaches it with gRPC, which would send that to `https_proxy` too."""
    if not any(name.lower().endswith("_proxy") for name in environment):
        return {}
    usual = environment.get("no_proxy") or environment.get("NO_PROXY", "")
    lists = {name: environment.get(name) or usual for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy")}
    # Most programs read a star as "every host" only when it stands alone.
    return {
        name: hosts if hosts == "*" and name != "no_grpc_proxy" else f"{hosts},{address}".lstrip(",")
        for name, hosts in lists.items()
    }


def main(home: str, run_id: str, task_id: str, folder: str, address: str, port: str) -> int:
    parent, run = Parent(), Run.at(home, run_id)
    signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    task, status = run.placed_task(task_id), run.status(task_id)
    node = Shard(int(os.environ[INDEX_VARIABLE]), task.options.resources.nodes)
    plan = plan_for(task, Allocation(is_remote=True))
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
    parent.end_descendants(task.options.resources.grace.seconds)
    child.returncode = parent.exited.get(child.pid, -signal.SIGKILL)
    # srun kills all nodes when one fails. After a stop signal they may still be saving, so this one exits with 0.
    return 0 if parent.stop_signal else child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (LaunchError, OSError) as error:
        sys.exit(f"error: {error}")
