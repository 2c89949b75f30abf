"""A model's activations for a whole data set, which move through the model one block at a time and wait on disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxtyping import Array

from ..data.dataset import Split
from ..model.forward import Activations, Block, BlockInput, Network, embed_tokens, run_block
from ..runtime.mesh import put_batch
from ..runtime.spill import Spill


class ActivationStream:
    """The activations of every batch at one point of the model. It starts just after the embedding."""

    def __init__(self, network: Network, batches: Sequence[Split], batch_size: int, folder: Path) -> None:
        self._embeddings, self._folder = network.embeddings, folder
        self._rows, self._activations = Spill[tuple[Array, Array]](folder), Spill[Activations](folder)
        for dataset, rows in batches:
            sequences = dataset.sequences(rows)
            tokens = put_batch(network.sharding, sequences.tokens, batch_size)
            self._rows.append((tokens, put_batch(network.sharding, sequences.lengths, batch_size)))
            self._activations.append(embed_tokens(self._embeddings, tokens)[0])

    def inputs(self, index: int) -> Iterator[tuple[BlockInput, Array]]:
        """For each batch: the current activations, the side input of the layer at `index`, and the lengths."""
        for activations, (tokens, lengths) in zip(self._activations, self._rows, strict=True):
            has_side_input = self._embeddings.per_layer_embedding is not None
            yield (activations, embed_tokens(self._embeddings, tokens)[1][index] if has_side_input else None), lengths

    def advance(self, block: Block, index: int) -> None:
        """Runs every batch through `block`, which belongs to the layer at `index`."""
        outputs = Spill[Activations](self._folder)
        for inputs, _ in self.inputs(index):
            outputs.append(run_block(block, *inputs))
        self.move_to(outputs)

    def move_to(self, outputs: Spill[Activations]) -> None:
        """Advances to outputs that the caller has already computed."""
        self._activations = outputs
