"""Sketching a group of layers, by running each batch forwards and backwards through the model's blocks."""

from collections.abc import Sequence
from itertools import cycle, islice

import jax
import numpy as np

from ..model.forward import Network, backpropagate_block
from ..model.layers import embedding_layers
from ..model.sequences import Sequences
from ..runtime.mesh import put_batch
from . import fisher
from .fisher import Factors, Pass, Sums, fisher_gradient, sketch_block
from .store import Sketch
from .symmetric import Panels, Triangle, to_triangle, trace


def sketch_passes(sketch: str, count: int) -> list[Pass]:
    """The passes over the data that a `sketch` setting needs. `count` applies to Sketch A only."""
    if sketch == "a":
        return [Pass.INPUTS, *islice(cycle([Pass.WEIGHTED_OUTPUTS, Pass.WEIGHTED_INPUTS]), count - 1)]
    return [Pass.GRADIENTS if sketch == "b" else Pass.INPUTS]


class Calibrator:
    """Holds the running sums for `layers`. For each pass, call `begin` and then `add` with every batch."""

    def __init__(
        self, network: Network, layers: range, passes: Sequence[Pass], widest_output: float, labels: str, seed: int
    ) -> None:
        self._network, self._layers, self._passes, self._labels, self._seed = network, layers, passes, labels, seed
        sums = {index: fisher.empty_sums(network.blocks[index], widest_output=widest_output) for index in layers}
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
            if head is not None and kind == self._passes[0]:
                head = fisher.add_head_inputs(head, final.hidden, lengths)
            if kind != Pass.INPUTS:
                gradient = fisher_gradient(network.embeddings, final, lengths, numbers, self._seed, labels=self._labels)
            del final
        while inputs:
            index, saved = inputs.popitem()
            block = network.blocks[index]
            if index in sums:
                gradient, sums[index] = sketch_block(block, saved, gradient, sums[index], lengths, kind=kind)
            elif gradient is not None:
                gradient = backpropagate_block(block, saved, gradient)
        self.state = jax.block_until_ready((sums, head))

    def sketch(self, samples: int) -> Sketch:
        """The sums divided by `samples`, on the host. This frees the sums on the devices, so call it only once."""
        sums, head = self.state
        sketch = {}
        for index in self._layers:
            for path, panels in sums.pop(index).items():
                factors = Factors(to_triangle(panels.input), to_triangle(panels.output) if panels.output else None)
                if len(self._passes) > 1 and factors.output is not None:
                    # Sketch A fixes only the product's scale. Give each factor the product's trace, as in Sketch B.
                    factors = Factors(_scaled(factors.input, factors.output), _scaled(factors.output, factors.input))
                sketch[*self._network.block_path(index), *path] = jax.tree.map(lambda side: side / samples, factors)
        if head is not None:
            sketch[[*embedding_layers(self._network.embeddings)][-1]] = Factors(to_triangle(head) / samples)
        return sketch


def _scaled(factor: Triangle, other: Triangle) -> Triangle:
    """The factor times the trace of the other one."""
    return np.asarray(factor * trace(other).astype(np.float32)[..., None])
