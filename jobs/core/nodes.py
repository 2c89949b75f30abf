"""A lane as one process on each of several nodes, whose devices form one mesh."""

import os
from functools import partial

import jax
import numpy as np
from jax._src.lib import _jax
from jax.experimental import multihost_utils

from launcher.lane import Shard


def join_nodes(node: Shard) -> None:
    """Comes before any use of a device."""
    if node.count == 1:
        return
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    if os.environ["JAX_COORDINATOR_ADDRESS"].startswith("127."):
        # With every node on one machine, CPU collectives need not listen on the network.
        _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(num_processes=node.count, process_id=node.index, cluster_detection_method="deactivate")


def on_any_node(holds: bool) -> bool:
    """Every node must call it at the same step."""
    return holds if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(holds)).any())


def leave_nodes(node: Shard) -> bool:
    """Whether this node writes the result. Device arrays die here: orbax would wait for the other nodes to save too."""
    if node.count > 1:
        from jax.extend.backend import clear_backends

        jax.distributed.shutdown()
        clear_backends()
    return node.index == 0
