"""Copying a model from disk to the devices: whole if it fits, and otherwise a few blocks at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from launcher.lane import Context, LaneError, phase

from ..runtime.compiled import bytes_per_device, current_rehearsal, size_bytes
from ..runtime.mesh import device_sharding, put
from .dequantizing import can_dequantize, dequantize
from .forward import Block, Network
from .layers import LayerPath, is_matrix, layer_name, stored_weights
from .loading import AnyModel, abstract_decoder
from .threads import in_threads

# By default a model stays whole on the devices if it takes at most this share of each one's memory.
_RESIDENT_SHARE = 0.9
# The share that a larger model gets, which leaves the lane room to work.
_STREAMED_SHARE = 0.5
# The streamed blocks on the devices at one time: the one in use, the next, and the last, which a loop still refers to.
_WINDOW_BLOCKS = 3


def on_devices(
    model: AnyModel, context: Context, without: Collection[LayerPath] = (), budget_bytes: int | None = None
) -> Network:
    """The model as a `Network` on the task's devices, with dense matrices in the activations' dtype.

    The matrices named in `without` are left with no weights, for the caller to replace.

    `budget_bytes` is the memory that the network may take on each device. If the model is larger, as many blocks stay
    there as fit beside the embeddings and a window of three blocks, and the others are copied each time that they are
    indexed. The embeddings and the window are there whatever the budget.
    """
    embeddings, *blocks = parts = _parts(model, context, without)
    total = sum(part.device_bytes for part in parts)
    if budget_bytes is None:
        memory = context.memory_bytes
        budget_bytes = total if memory is None or total <= _RESIDENT_SHARE * memory else int(_STREAMED_SHARE * memory)
    if total <= budget_bytes:
        placed_embeddings, *placed_blocks = _place(parts)
        return Network(placed_embeddings, placed_blocks)
    kept = _resident_blocks([block.device_bytes for block in blocks], budget_bytes - embeddings.device_bytes)
    placed_embeddings, *placed_blocks = _place([embeddings, *(blocks[index] for index in kept)])
    return Network(placed_embeddings, StreamedBlocks(blocks, dict(zip(kept, placed_blocks, strict=True))))


def device_bytes(model: AnyModel, context: Context, without: Collection[LayerPath] = ()) -> int:
    """The memory that the whole model takes on each device. With this as its budget, it is resident."""
    return sum(part.device_bytes for part in _parts(model, context, without))


class _Transfer(NamedTuple):
    """An array or a matrix on its way to the devices."""

    # On the host or on disk. None for a matrix that is left without weights.
    source: Any
    # The shape, dtype and sharding that it has on the devices.
    slot: jax.ShapeDtypeStruct

    @property
    def is_packed(self) -> bool:
        return is_matrix(self.source) and can_dequantize(self.source)

    def send(self) -> Any:
        """Only copies, and so may run in any thread. Computations must start in the same order on every device."""
        if self.source is None:
            return None
        if self.is_packed:
            everywhere = jax.NamedSharding(cast(jax.NamedSharding, self.slot.sharding).mesh, jax.P())
            return jax.tree.map(lambda array: _put(partial(np.asarray, array), array, everywhere), self.source)
        read = partial(stored_weights if is_matrix(self.source) else np.asarray, self.source)
        return _put(read, self.slot, self.slot.sharding)

    def finish(self, sent: Any) -> Any:
        if not self.is_packed:
            return sent
        return dequantize(sent, dtype=self.slot.dtype, partition=cast(jax.NamedSharding, self.slot.sharding).spec)


def _put(read: Callable[[], object], like: Any, sharding: Any) -> jax.Array:
    """Waits for the copy, so that the host's array can go. A rehearsal reads nothing."""
    if rehearsal := current_rehearsal():
        return cast(jax.Array, rehearsal.hold(like.shape, like.dtype, sharding))
    return put(np.asarray(read(), like.dtype, order="C"), sharding).block_until_ready()


class _Part(NamedTuple):
    """A block or the embeddings: a transfer for each array, and the structure that the arrays go into."""

    transfers: list[_Transfer]
    structure: Any

    @property
    def device_bytes(self) -> int:
        return bytes_per_device([transfer.slot for transfer in self.transfers if transfer.source is not None])

    def finish(self, sent: Sequence[object]) -> Any:
        arrays = [transfer.finish(each) for transfer, each in zip(self.transfers, sent, strict=True)]
        return jax.tree.unflatten(self.structure, arrays)


def _parts(model: AnyModel, context: Context, without: Collection[LayerPath]) -> list[_Part]:
    """The embeddings, followed by each block."""
    sharding = device_sharding(context.parallel)
    empty = abstract_decoder(model.decoder.config, sharding)
    slots, sources = (jax.tree.leaves_with_path(each, is_leaf=is_matrix) for each in (empty, model.decoder))
    transfers: dict[int, _Transfer] = {}
    for (keys, node), (_, source) in zip(slots, sources, strict=True):
        path, slot = tuple(map(str, keys)), node.weights if is_matrix(node) else node
        assert source.shape == slot.shape, f"{layer_name(path)} has shape {source.shape}, and not {slot.shape}"
        try:
            slot.sharding.shard_shape(slot.shape)
        except ValueError:
            raise LaneError(
                f"{layer_name(path)} has {slot.shape[0]} {'rows' if slot.ndim == 2 else 'experts'}, which do not split "
                f"over {sharding.mesh.size} devices. Use --parallel data, or a number of devices that divides it."
            ) from None
        transfers[len(transfers)] = _Transfer(None if path in without else source, slot)
    numbered = Network.of(jax.tree.unflatten(jax.tree.structure(empty), list(transfers)), context.attention)
    flattened = map(jax.tree.flatten, (numbered.embeddings, *numbered.blocks))
    return [_Part([transfers[number] for number in numbers], structure) for numbers, structure in flattened]


def _send(part: _Part) -> list[object]:
    if current_rehearsal():
        return [transfer.send() for transfer in part.transfers]
    return in_threads((transfer.send, size_bytes(transfer.source)) for transfer in part.transfers)


def _start_sending(part: _Part) -> Callable[[], list[object]]:
    """Sends a part in the background, and returns a function that waits for it."""
    if current_rehearsal():
        sent = _send(part)
        return lambda: sent
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_send, part)
    pool.shutdown(wait=False)
    return phase("transfer")(future.result)


def _place(parts: Sequence[_Part]) -> list[Any]:
    """Each part is sent while the one before it is dequantized."""
    placed, arriving = [], _start_sending(parts[0])
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        sent = arriving()
        if following is not None:
            arriving = _start_sending(following)
        placed.append(part.finish(sent))
    return placed


def _resident_blocks(sizes: Sequence[int], budget_bytes: int) -> list[int]:
    """The blocks that stay. They are spread evenly, so that their arithmetic hides the copying of the others."""
    *layers, norm = sizes
    room = budget_bytes - norm - _WINDOW_BLOCKS * max(layers)
    for count in range(len(layers), 0, -1):
        kept = [number * len(layers) // count for number in range(count)]
        if sum(layers[index] for index in kept) <= room:
            return [*kept, len(layers)]
    return [len(layers)]


class StreamedBlocks(Sequence[Block]):
    """A network's blocks, of which only some stay on the devices.

    Each of the others is copied there when it is indexed, and dropped when a different block is. Meanwhile the next one
    in the direction of travel is copied in the background.
    """

    def __init__(self, parts: Sequence[_Part], resident: dict[int, Block]) -> None:
        self._parts, self._resident = parts, resident
        self._current: dict[int, Block] = {}
        self._arriving: dict[int, Callable[[], list[object]]] = {}
        self._last_index = -1

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Block]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Block:  # type: ignore[override]
        if isinstance(index, slice):
            raise TypeError("a slice of streamed blocks would put them all on the devices. Index them one at a time.")
        index = range(len(self))[index]
        if index != self._last_index:
            self._move_to(index)
        return self._current[index]

    def _move_to(self, index: int) -> None:
        is_forwards = index == 0 or self._last_index < index < len(self) - 1
        ahead = range(index + 1, len(self)) if is_forwards else range(index - 1, -1, -1)
        following = next((each for each in ahead if each not in self._resident), None)
        self._current, self._last_index = {}, -1
        for unwanted in self._arriving.keys() - {index, following}:
            # Waited for, so that its memory is free before another block takes its place.
            self._arriving.pop(unwanted)()
        block = self._resident.get(index)
        sent = [] if block else (self._arriving.pop(index, None) or _start_sending(self._parts[index]))()
        if following is not None and following not in self._arriving:
            self._arriving[following] = _start_sending(self._parts[following])
        self._current, self._last_index = {index: block or self._parts[index].finish(sent)}, index
