"""Tasks on several nodes. Each node runs one process, and the launcher joins their devices with `jax.distributed`."""

from typing import cast

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.extend.backend import clear_backends

from launcher.lane import Shard


def on_any_node(condition: bool) -> bool:
    """Whether the condition is true on any node. All nodes must call this at the same point."""
    return condition if jax.process_count() == 1 else bool(process_allgather(np.array(condition)).any())


def from_first_node[Tree](tree: Tree) -> Tree:
    """Gives every node the first node's host arrays. GPU kernels need not give the same bits on each node."""
    if jax.process_count() == 1:
        return tree
    return cast(Tree, jax.tree.map(lambda arrays: arrays[0], process_allgather(tree)))


def leave_nodes(node: Shard, *, restart_jax: bool = False) -> bool:
    """Disconnects this process from the other nodes, and says whether it is the one that writes the result.

    Set `restart_jax` before saving with orbax, which would otherwise wait for the other nodes. It discards all device
    arrays.
    """
    if node.count > 1:
        jax.distributed.shutdown()
        if restart_jax:
            clear_backends()
    return node.index == 0
