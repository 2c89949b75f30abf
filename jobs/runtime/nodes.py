"""Tasks on several nodes. Each node runs one process, and the launcher joins their devices with `jax.distributed`."""

from typing import cast

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from launcher.lane import Shard


def on_any_node(condition: bool) -> bool:
    """Whether the condition is true on any node. All nodes must call this at the same point."""
    return condition if jax.process_count() == 1 else bool(process_allgather(np.array(condition)).any())


def from_first_node[Tree](tree: Tree) -> Tree:
    """Gives every node the first node's host arrays. GPU kernels need not give the same bits on each node."""
    if jax.process_count() == 1:
        return tree
    return cast(Tree, jax.tree.map(lambda arrays: arrays[0], process_allgather(tree)))


def leave_nodes(node: Shard) -> bool:
    """Disconnects this process from the other nodes, and says whether it is the one that writes the result."""
    if node.count > 1:
        jax.distributed.shutdown()
    return node.index == 0
