"""Sketching a group of layers, by running each batch forwards and backwards through the model's blocks."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from ..model.forward import Network, backpropagate_block
from ..model.sequences import Sequences
from ..runtime.mesh import put_batch, wait_for
from . import fisher
from .finishing import finished_block, finished_head
from .fisher import Pass, Sums, fisher_gradient, sketch_block
from .recipe import Recipe
from .store import Sketch
from .symmetric import Panels


class Calibrator:
    """Holds the running sums for `layers`. For each pass, call `begin` and then `add` with every batch."""

    def __init__(self, network: Network, layers: range, recipe: Recipe) -> None:
        self._network, self._layers, self._recipe = network, layers, recipe
        sums = {index: fisher.empty_sums(network.blocks[index], limits=recipe.limits) for index in layers}
        is_last = layers.stop == len(network.blocks) - 1
        # The group with the last layer also sums the inputs of the output head.
        head = fisher.empty_head_sums(network.embeddings) if is_last else None
        # This is what a checkpoint saves.
        self.state: tuple[dict[int, Sums], Panels | None] = sums, head

    def begin(self, kind: Pass) -> None:
        """Prepares the sums for a pass of this kind. Only Sketch A needs anything done."""
        if kind in (Pass.WEIGHTED_INPUTS, Pass.WEIGHTED_OUTPUTS):
            sums, _ = self.state
            for index in sums:
                sums[index] = fisher.begin_iteration(sums[index], kind=kind)

    def add(self, kind: Pass, batch: Sequences, samples: range, rows: int) -> None:
        """Adds a batch, padded to `rows` rows. `samples` numbers its sequences, which seeds their random labels."""
        network, (sums, head) = self._network, self.state
        arrays = batch.tokens, batch.lengths, np.array(samples, np.int32)
        tokens, lengths, numbers = (put_batch(network.sharding, array, rows) for array in arrays)
        # A pass that needs neither gradients nor the head's inputs can stop after this group's last layer.
        stop = self._layers.stop if kind == Pass.INPUTS and head is None else None
        inputs = dict(islice(enumerate(network.block_inputs(tokens)), self._layers.start, stop))
        gradient = None
        if stop is None:
            final, _ = inputs.pop(len(network.blocks))
            if head is not None and kind == self._recipe.passes[0]:
                head = fisher.add_head_inputs(head, final.hidden, lengths)
            if kind != Pass.INPUTS:
                seed, labels = self._recipe.seed, self._recipe.labels
                gradient = fisher_gradient(network.embeddings, final, lengths, numbers, seed, labels=labels)
            del final
        while inputs:
            index, saved = inputs.popitem()
            block = network.blocks[index]
            if index in sums:
                gradient, sums[index] = sketch_block(block, saved, gradient, sums[index], lengths, kind=kind)
            elif gradient is not None:
                gradient = backpropagate_block(block, saved, gradient)
        self.state = wait_for((sums, head))

    def finish(self, samples: int) -> Iterator[Sketch]:
        """The factors on the devices: the head's, and then each layer's. This frees the sums, so call it only once."""
        (sums, head), self.state = self.state, ({}, None)
        if head is not None:
            yield finished_head(self._network, head, samples, self._recipe)
        for index in self._layers:
            yield finished_block(self._network, index, sums.pop(index), samples, self._recipe)
