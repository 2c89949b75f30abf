"""Where arrays live. Models are read, converted and saved on the host, and placed on the devices to compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array
from lalamo.utils.sharding import LogicalAxis, ShardingConfig

from .steps import current_rehearsal, hollow

_LAYOUTS = {
    "replicated": ShardingConfig.replicated,
    "data": ShardingConfig.data_parallel,
    "tensor": ShardingConfig.tensor_parallel,
    "fsdp": ShardingConfig.fully_sharded_data_parallel,
}


def device_sharding(parallel: str) -> ShardingConfig:
    return _LAYOUTS[parallel](rehearsal.devices if (rehearsal := current_rehearsal()) else jax.devices())


@contextmanager
def on_host() -> Iterator[ShardingConfig]:
    # lalamo cannot load or save int4 zero points outside a mesh, even on one device.
    sharding = ShardingConfig.replicated(jax.local_devices(backend="cpu")[:1])
    with jax.set_mesh(sharding.mesh):
        yield sharding


@contextmanager
def on_device(device: jax.Device) -> Iterator[jax.NamedSharding]:
    """For this thread, whatever mesh the process is in."""
    mesh = jax.make_mesh((1,), ("device",), axis_types=(jax.sharding.AxisType.Auto,), devices=[device])
    with jax.set_mesh(mesh):
        yield jax.NamedSharding(mesh, jax.P())


def axis_size(sharding: ShardingConfig, axis: LogicalAxis) -> int:
    name = sharding.resolve_axis(axis)
    return 1 if name is None else sharding.mesh.shape[name]


def batch_rows(sharding: ShardingConfig, batch_size: int) -> int:
    """The batch size rounded up so that it splits evenly over the devices."""
    return batch_size + -batch_size % axis_size(sharding, LogicalAxis.BATCH)


def put(array: np.ndarray, sharding: jax.sharding.Sharding, dtype: Any = None) -> Array:
    """Every node has the whole array. `device_put` would send it between them to make sure."""
    if rehearsal := current_rehearsal():
        return rehearsal.hold(array.shape, dtype or array.dtype, sharding)
    array = array.astype(dtype or array.dtype, copy=False)
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def to_host(tree: Any) -> Any:
    if current_rehearsal():
        return jax.tree.map(lambda array: hollow(array.shape, array.dtype), tree)

    def whole(array: Array) -> Any:
        return array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)

    return jax.device_get(jax.tree.map(whole, tree))


def put_batch(sharding: ShardingConfig, array: np.ndarray, rows: int) -> Array:
    """Pads with rows of zeros, which have length zero and so count for nothing."""
    if rows > len(array):
        array = np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
    return put(array, sharding.resolve_sharding((LogicalAxis.BATCH,) + (None,) * (array.ndim - 1)))


def put_replicated(sharding: ShardingConfig, array: np.ndarray) -> Array:
    return put(array, sharding.make_sharding((None,) * array.ndim))
