"""A model's activations for a whole data set, which move through the model one block at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from ..model.forward import Activations, Block, BlockInput, Network, embed_tokens, run_block
from ..runtime.compiled import bytes_per_device, current_rehearsal, placeholder_array, size_bytes
from ..runtime.mesh import put_replicated, wait_for
from ..runtime.spill import Spill


class Rows(NamedTuple):
    """A batch on the devices."""

    tokens: Int[Array, "batch tokens"]
    lengths: Int[Array, " batch"]


class Room(NamedTuple):
    """Where a stream may keep its activations."""

    # They stay on the devices for as long as they take at most this much of each one's memory.
    device_bytes: int
    # Otherwise they wait in a file here.
    folder: Path
    # How many batches the data has. A rehearsal runs only a few of them.
    batches: int


class ActivationStream:
    """The activations of every batch at one point of the model. It starts just after the embedding."""

    def __init__(self, network: Network, batches: Sequence[Rows], room: Room) -> None:
        self._network, self._batches, self._room = network, batches, room
        self._current = self._following = Spill[Activations](room.folder, on_devices=True)
        self._unrehearsed: Array | None = None
        # The most that the activations at one point have taken on disk.
        self.disk_bytes = 0
        for rows in batches:
            self.append(embed_tokens(network.embeddings, rows.tokens)[0])

    def inputs(self, layer: int, *, is_last_use: bool = False) -> Iterator[BlockInput]:
        """For each batch, the current activations and the side input of this layer.

        The last use frees each batch in turn. The caller must then `append` what follows it.
        """
        embeddings, current = self._network.embeddings, self._current
        has_side_input = embeddings.per_layer_embedding is not None
        for activations, rows in zip(current.drain() if is_last_use else current, self._batches, strict=True):
            yield activations, embed_tokens(embeddings, rows.tokens)[1][layer] if has_side_input else None

    def append(self, activations: Activations) -> None:
        """Adds a batch's next activations. With the last batch, they become the current ones."""
        if self._following is self._current:
            self._following = self._spill_for(activations)
        self._following.append(activations)
        if len(self._following) == len(self._batches):
            self._current = self._following

    def advance(self, block: Block, layer: int) -> None:
        """Runs every batch through `block`, which belongs to this layer."""
        outputs = None
        for inputs in self.inputs(layer, is_last_use=True):
            previous, outputs = outputs, run_block(block, *inputs)
            # The host stays one batch ahead of the devices, and no further.
            wait_for(previous)
            self.append(outputs)

    def _spill_for(self, first: Activations) -> Spill[Activations]:
        """Decided anew at each block, since activations grow where layers share their keys and values."""
        batch_bytes, room = bytes_per_device(first), self._room
        fits, self._unrehearsed = room.batches * batch_bytes <= room.device_bytes, None
        if not fits:
            self.disk_bytes = max(self.disk_bytes, room.batches * size_bytes(first))
        elif current_rehearsal():
            shape = room.batches - len(self._batches), batch_bytes
            self._unrehearsed = put_replicated(self._network.sharding, placeholder_array(shape, np.uint8))
        return Spill(room.folder, on_devices=fits)
