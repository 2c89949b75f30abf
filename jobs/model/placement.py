"""Copying a model from the host to the devices."""

from collections.abc import Collection
from typing import cast

import jax
import numpy as np
from lalamo.modules import Decoder
from lalamo.utils.sharding import ShardingConfig
from lalamo.weight_matrix import WeightMatrix

from launcher.lane import Context, LaneError

from ..runtime.mesh import device_sharding, put
from .forward import Network
from .layers import LayerPath, layer_name, stored_weights
from .loading import AnyModel, abstract_decoder


def on_devices(model: AnyModel, context: Context, without: Collection[LayerPath] = ()) -> Network:
    """The model as a `Network` on the task's devices. `without` is as in `place`."""
    return Network.of(place(model.decoder, device_sharding(context.parallel), without), context.attention)


def place(decoder: Decoder, sharding: ShardingConfig, without: Collection[LayerPath] = ()) -> Decoder:
    """Copies a host decoder to the devices, with dense matrices in the activations' dtype.

    The matrices named in `without` are left with no weights, for the caller to replace.
    """

    def is_matrix(node: object) -> bool:
        return isinstance(node, WeightMatrix)

    slots, structure = jax.tree.flatten_with_path(abstract_decoder(decoder.config, sharding), is_leaf=is_matrix)
    placed: list[object] = []
    for (keys, slot), source in zip(slots, jax.tree.leaves(decoder, is_leaf=is_matrix), strict=True):
        path = tuple(map(str, keys))
        if not is_matrix(slot):
            placed.append(_put(np.asarray(source), slot, path))
            continue
        try:
            slot.weights.sharding.shard_shape(slot.shape)
        except ValueError:
            raise LaneError(
                f"{layer_name(path)} has {slot.shape[0]} {'rows' if slot.ndim == 2 else 'experts'}, which do not split "
                f"over {sharding.mesh.size} devices. Use --parallel data, or a number of devices that divides it."
            ) from None
        weights = None if path in without else _put(stored_weights(source), slot.weights, path)
        placed.append(jax.tree.unflatten(jax.tree.structure(slot), [weights]))
    return cast(Decoder, jax.tree.unflatten(structure, placed))


def _put(array: np.ndarray, slot: jax.ShapeDtypeStruct, path: LayerPath) -> jax.Array:
    assert array.shape == slot.shape, f"{layer_name(path)} has shape {array.shape}, and its config says {slot.shape}"
    return put(array, slot.sharding, slot.dtype)
