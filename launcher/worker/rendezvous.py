"""The variables by which the processes of one task find each other."""

import socket
from collections.abc import Mapping

from ..lane import Shard

LOOPBACK = "127.0.0.1"


def free_port(address: str) -> int:
    """One that nothing on this machine listens on, in the address's family."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as free:
        free.bind(("::1" if ":" in address else LOOPBACK, 0))
        return int(free.getsockname()[1])


def torchrun_defaults(node: Shard, devices: int, address: str, port: str) -> dict[str, str]:
    """A process for each card. With a port of its own, a task does not join the group of another on its machine."""
    options = _pytorch_group(node, address, port) | {"NPROC_PER_NODE": str(devices)}
    return {f"PET_{name}": value for name, value in options.items()}


def _pytorch_group(node: Shard, address: str, port: str) -> dict[str, str]:
    return {"MASTER_ADDR": address, "MASTER_PORT": port, "NODE_RANK": str(node.index), "NNODES": str(node.count)}


def rendezvous(node: Shard, devices: int, address: str, port: str) -> dict[str, str]:
    """The variables by which JAX, PyTorch and torchrun find the other nodes. A node's one process has all its cards."""
    index, count = str(node.index), str(node.count)
    return {
        "JAX_COORDINATOR_ADDRESS": f"{address}:{port}",
        **({"JAX_COORDINATOR_BIND_ADDRESS": f"{address}:{port}"} if address.startswith("127.") else {}),
        "JAX_NUM_PROCESSES": count,
        "JAX_PROCESS_ID": index,
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(devices))),
        **_pytorch_group(node, address, port),
        "WORLD_SIZE": count,
        "RANK": index,
        "LOCAL_RANK": "0",
        **torchrun_defaults(node, devices, address, port),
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
