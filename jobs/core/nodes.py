"""A lane as one process on each of several nodes, which the launcher has joined into one set of devices."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.backend import clear_backends

from launcher.lane import Shard


def on_any_node(holds: bool) -> bool:
    """Every node must call it at the same step."""
    return holds if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(holds)).any())


def of_first_node[Tree](tree: Tree) -> Tree:
    """For host arrays that each node has computed, where a card's kernels need not give the same bits twice."""
    if jax.process_count() == 1:
        return tree
    return jax.tree.map(lambda arrays: arrays[0], multihost_utils.process_allgather(tree))


def leave_nodes(node: Shard, *, restart_jax: bool = False) -> bool:
    """Whether this node writes the result. orbax waits for every node to save, unless JAX restarts with no arrays."""
    if node.count > 1:
        jax.distributed.shutdown()
        if restart_jax:
            clear_backends()
    return node.index == 0
