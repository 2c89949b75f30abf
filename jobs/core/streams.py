"""A model's hidden states for all the rows of some data, which go through the blocks together and wait on disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array

from .forward import Block, Carry, Extra, Network, block_step, embed_step
from .mesh import put_batch
from .spill import Spill

# A data set, and some of its rows.
type Rows = tuple[Any, range]


class Stream:
    def __init__(self, network: Network, batches: Sequence[Rows], batch_size: int, folder: Path) -> None:
        self._ends, self._folder = network.ends, folder
        self._rows, self._carries = Spill(folder), Spill(folder)
        for dataset, rows in batches:
            sequences = dataset.sequences(rows)
            tokens, lengths = (
                put_batch(network.sharding, array, batch_size) for array in (sequences.tokens, sequences.lengths)
            )
            self._rows.append((tokens, lengths))
            self._carries.append(embed_step(self._ends, tokens)[0])

    def given(self, index: int) -> Iterator[tuple[Carry, Extra, Array]]:
        """What the block with this index gets of each batch, and the batch's lengths."""
        for carry, (tokens, lengths) in zip(self._carries, self._rows, strict=True):
            has_extra = self._ends.per_layer_embedding is not None
            yield carry, embed_step(self._ends, tokens)[1][index] if has_extra else None, lengths

    def advance(self, block: Block, index: int) -> None:
        later = Spill(self._folder)
        for carry, extra, _ in self.given(index):
            later.append(block_step(block, carry, extra))
        self.move_to(later)

    def move_to(self, later: Spill) -> None:
        self._carries = later
