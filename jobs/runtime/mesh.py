"""Where arrays live. Models are read, converted and saved on the host, and placed on the devices to compute."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array
from lalamo.utils.sharding import LogicalAxis, ShardingConfig

from launcher.lane import phase

from .compiled import current_rehearsal, placeholder_array

_LAYOUTS = {
    "replicated": ShardingConfig.replicated,
    "data": ShardingConfig.data_parallel,
    "tensor": ShardingConfig.tensor_parallel,
    "fsdp": ShardingConfig.fully_sharded_data_parallel,
}
# A card sends an array of this size or more to page-locked memory, which is many times as fast.
_PINNED_BYTES = 2**22


def is_cpu(device: jax.Device) -> bool:
    return bool(device.platform == "cpu")


def is_on_cpu(sharding: ShardingConfig) -> bool:
    return is_cpu(sharding.mesh.devices.flat[0])


def local_devices() -> Sequence[jax.Device]:
    """This node's devices. In a rehearsal these are the devices it stands in for."""
    return rehearsal.devices if (rehearsal := current_rehearsal()) else jax.local_devices()


def device_sharding(parallel: str) -> ShardingConfig:
    """The mesh over all devices for a `parallel` setting. In a rehearsal these are the devices it stands in for."""
    return _LAYOUTS[parallel](rehearsal.devices if (rehearsal := current_rehearsal()) else jax.devices())


@contextmanager
def on_host() -> Iterator[ShardingConfig]:
    """Computes on one CPU device inside this block, and gives the sharding for that."""
    # lalamo cannot load or save int4 zero points outside a mesh, even on one device.
    sharding = ShardingConfig.replicated(jax.local_devices(backend="cpu")[:1])
    with jax.set_mesh(sharding.mesh):
        yield sharding


@contextmanager
def on_device(device: jax.Device) -> Iterator[jax.NamedSharding]:
    """Computes on one device inside this block. It affects only this thread, and overrides the process's mesh."""
    mesh = jax.make_mesh((1,), ("device",), axis_types=(jax.sharding.AxisType.Auto,), devices=[device])
    with jax.set_mesh(mesh):
        yield jax.NamedSharding(mesh, jax.P())


def axis_size(sharding: ShardingConfig, axis: LogicalAxis) -> int:
    name = sharding.resolve_axis(axis)
    return 1 if name is None else sharding.mesh.shape[name]


def batch_rows(sharding: ShardingConfig, batch_size: int) -> int:
    """The batch size rounded up so that it splits evenly over the devices."""
    return batch_size + -batch_size % axis_size(sharding, LogicalAxis.BATCH)


@phase("transfer")
def put(array: np.ndarray | Array, sharding: jax.sharding.Sharding, dtype: np.dtype | None = None) -> Array:
    """Copies an array to the devices. A rehearsal only counts its memory."""
    if rehearsal := current_rehearsal():
        return cast(Array, rehearsal.hold(array.shape, dtype or array.dtype, sharding))
    array = array.astype(dtype or array.dtype, copy=False)
    if sharding.is_fully_addressable:
        return cast(Array, jax.device_put(array, sharding))
    # Every node has the whole array already. `device_put` would send it between the nodes to check that they agree.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def wait_for[Tree](tree: Tree) -> Tree:
    """Waits until the devices have computed these arrays."""
    with phase("device"):
        return cast(Tree, jax.block_until_ready(tree))


def to_host[Tree](tree: Tree) -> Tree:
    """The same tree with numpy arrays, gathered from all nodes. A rehearsal gets placeholders."""
    if current_rehearsal():
        return cast(Tree, jax.tree.map(lambda array: placeholder_array(array.shape, array.dtype), tree))

    def gathered(array: Array) -> object:
        if not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        if array.nbytes >= _PINNED_BYTES and array.is_fully_replicated and not is_cpu(next(iter(array.devices()))):
            first = array.addressable_data(0)
            return jax.device_put(first, first.sharding.with_memory_kind("pinned_host"))
        return array

    wait_for(tree)
    with phase("transfer"):
        return cast(Tree, jax.device_get(jax.tree.map(gathered, tree)))


def put_batch(sharding: ShardingConfig, array: np.ndarray, rows: int) -> Array:
    """Splits a batch over the devices, padded to `rows` rows with zeros. Padding has length zero, so it is ignored."""
    if rows > len(array):
        array = np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
    return put(array, sharding.resolve_sharding((LogicalAxis.BATCH,) + (None,) * (array.ndim - 1)))


def put_replicated(sharding: ShardingConfig, array: np.ndarray) -> Array:
    return put(array, sharding.make_sharding((None,) * array.ndim))
