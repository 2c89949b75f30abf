"""Sketching one layer at a time, over all the samples, so that its factors can be used and freed before the next.

`Calibrator` takes each batch through the whole model, and so holds the sums of many layers. This holds the activations
of all samples at a few blocks instead. Both add the same terms in the same order.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array

from ..model.forward import Activations, Network, SideInput, backpropagate_block, embed_tokens, run_block
from ..model.sequences import Sequences
from ..runtime.mesh import put_batch, wait_for
from ..runtime.spill import Spill
from . import fisher
from .finishing import finished_block, finished_head
from .fisher import Pass
from .recipe import Recipe
from .recomputing import backwards
from .store import Sketch

# The activations or their gradients at one block, with an item for each batch.
type Level = Spill[Activations]


class Batch(NamedTuple):
    """Some sequences, on the devices."""

    tokens: Array
    lengths: Array
    # The sequences' numbers, which seed their random labels.
    samples: Array

    @classmethod
    def of(cls, network: Network, sequences: Sequences, samples: range, rows: int) -> Self:
        arrays = sequences.tokens, sequences.lengths, np.array(samples, np.int32)
        return cls(*(put_batch(network.sharding, array, rows) for array in arrays))


class LayerwiseSketcher:
    """`samples` counts the sequences in the `batches`. `new_level` says where activations are kept."""

    def __init__(
        self, network: Network, batches: Sequence[Batch], samples: int, recipe: Recipe, new_level: Callable[[], Level]
    ) -> None:
        self._network, self._batches, self._samples = network, batches, samples
        self._recipe, self._new_level = recipe, new_level
        # The index at which the head is asked for. It comes after the final norm.
        self.head = len(network.blocks)

    def sketches(self, wanted: Collection[int], spare_levels: int) -> Iterator[Sketch]:
        """Yields the factors, on the devices, of each wanted layer and of the head if that is wanted.

        They come last first, unless the recipe needs no gradients. Beside the first block's inputs and one level of
        gradients, at most `spare_levels` are kept.
        """
        if not wanted:
            return
        if self._recipe.passes == (Pass.INPUTS,):
            yield from self._forwards(wanted)
            return
        first, gradients = min(wanted), None
        inputs = self._advance(self._embedded(), range(first), keeps_inputs=False)
        for index, level in backwards(inputs, range(first, self.head + 1), spare_levels, self._advance):
            if index == self.head:
                if index in wanted:
                    yield self._sketch_head(level)
                gradients = self._head_gradients(level)
            elif index in wanted:
                gradients, sketch = self._sketch_layer(index, level, gradients)
                yield sketch
                del sketch
            else:
                assert gradients is not None
                gradients = self._backpropagate(index, level, gradients)
            # A level on disk keeps its file for as long as anything refers to it.
            del level

    def _forwards(self, wanted: Collection[int]) -> Iterator[Sketch]:
        level, reached = self._embedded(), 0
        for index in sorted(wanted):
            level, reached = self._advance(level, range(reached, index), keeps_inputs=False), index
            yield self._sketch_head(level) if index == self.head else self._sketch_layer(index, level, None)[1]

    def _embedded(self) -> Level:
        level = self._new_level()
        for batch in self._batches:
            level.append(embed_tokens(self._network.embeddings, batch.tokens)[0])
        return level

    def _side_input(self, index: int, batch: Batch) -> SideInput:
        """Computed again for each use, since keeping those of all layers would take several levels' memory."""
        embeddings = self._network.embeddings
        return None if embeddings.per_layer_embedding is None else embed_tokens(embeddings, batch.tokens)[1][index]

    def _advance(self, level: Level, blocks: range, keeps_inputs: bool = True) -> Level:
        for index in blocks:
            block, inputs = self._network.blocks[index], iter(level) if keeps_inputs else level.drain()
            level, keeps_inputs = self._new_level(), False
            for batch, activations in zip(self._batches, inputs, strict=True):
                level.append(outputs := run_block(block, activations, self._side_input(index, batch)))
            # Otherwise streamed blocks would be sent faster than the devices are done with them.
            wait_for(outputs)
        return level

    def _sketch_head(self, level: Level) -> Sketch:
        sums = fisher.empty_head_sums(self._network.embeddings)
        for batch, final in zip(self._batches, level, strict=True):
            sums = fisher.add_head_inputs(sums, final.hidden, batch.lengths)
        return finished_head(self._network, sums, self._samples, self._recipe)

    def _head_gradients(self, level: Level) -> Level:
        gradients, embeddings, recipe = self._new_level(), self._network.embeddings, self._recipe
        for (_, lengths, samples), final in zip(self._batches, level.drain(), strict=True):
            gradients.append(
                fisher.fisher_gradient(embeddings, final, lengths, samples, recipe.seed, labels=recipe.labels)
            )
        return gradients

    def _backpropagate(self, index: int, level: Level, gradients: Level) -> Level:
        block, earlier = self._network.blocks[index], self._new_level()
        for batch, inputs, gradient in zip(self._batches, level.drain(), gradients.drain(), strict=True):
            earlier.append(result := backpropagate_block(block, (inputs, self._side_input(index, batch)), gradient))
        wait_for(result)
        return earlier

    def _sketch_layer(self, index: int, level: Level, gradients: Level | None) -> tuple[Level, Sketch]:
        """Also returns the gradients of the layer's inputs. With `gradients`, the last pass uses up both levels."""
        block, earlier, passes = self._network.blocks[index], self._new_level(), self._recipe.passes
        sums = fisher.empty_sums(block, limits=self._recipe.limits)
        for number, kind in enumerate(passes, start=1):
            if kind in (Pass.WEIGHTED_INPUTS, Pass.WEIGHTED_OUTPUTS):
                sums = fisher.begin_iteration(sums, kind=kind)
            read = Spill.drain if gradients is not None and number == len(passes) else iter
            incoming = [None] * len(level) if gradients is None or kind == Pass.INPUTS else read(gradients)
            for batch, inputs, gradient in zip(self._batches, read(level), incoming, strict=True):
                with_side = inputs, self._side_input(index, batch)
                result, sums = fisher.sketch_block(block, with_side, gradient, sums, batch.lengths, kind=kind)
                if result is not None and number == len(passes):
                    earlier.append(result)
        return earlier, finished_block(self._network, index, sums, self._samples, self._recipe)
