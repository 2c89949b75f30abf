"""Sketching a group of layers: the passes over the data, and each batch's way through the blocks."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np

from .forward import Network, backward_step
from .mesh import put_batch
from .model import embedding_layers
from .sequences import Sequences
from .sketch import (
    Factors,
    Pass,
    Sums,
    begin_iteration,
    empty_head_sums,
    empty_sums,
    fisher_step,
    head_sketch_step,
    sketch_step,
)
from .sketch_store import Sketch
from .symmetric import Panels, to_triangle, trace


def passes_of(sketch: str, count: int) -> list[Pass]:
    if sketch == "a":
        return [Pass.INPUTS, *(Pass.WEIGHTED_OUTPUTS if odd % 2 else Pass.WEIGHTED_INPUTS for odd in range(1, count))]
    return [Pass.GRADIENTS if sketch == "b" else Pass.INPUTS]


class Calibrator:
    def __init__(
        self, network: Network, layers: range, passes: Sequence[Pass], widest_output: float, labels: str, seed: int
    ) -> None:
        self._network, self._layers, self._passes, self._labels, self._seed = network, layers, passes, labels, seed
        if passes[-1] == Pass.INPUTS:
            widest_output = 0
        sums = {index: empty_sums(network.blocks[index], widest_output=widest_output) for index in layers}
        is_last = layers.stop == len(network.blocks) - 1
        # The group with the last layer also sums what the head is given.
        self.state: tuple[dict[int, Sums], Panels | None] = sums, empty_head_sums(network.ends) if is_last else None

    def begin(self, kind: Pass) -> None:
        if kind in (Pass.WEIGHTED_INPUTS, Pass.WEIGHTED_OUTPUTS):
            sums, _ = self.state
            for index in sums:
                sums[index] = begin_iteration(sums[index], kind=kind)

    def add(self, kind: Pass, batch: Sequences, samples: range, rows: int) -> None:
        network, (sums, head) = self._network, self.state
        arrays = batch.tokens, batch.lengths, np.array(samples, np.int32)
        tokens, lengths, numbers = (put_batch(network.sharding, array, rows) for array in arrays)
        stop = self._layers.stop if kind == Pass.INPUTS and head is None else None
        given = dict(islice(enumerate(network.walk(tokens)), self._layers.start, stop))
        gradient: Any = None
        if stop is None:
            carry, _ = given.pop(len(network.blocks))
            if head is not None and kind == self._passes[0]:
                head = head_sketch_step(head, carry.hidden, lengths)
            if kind != Pass.INPUTS:
                gradient = fisher_step(network.ends, carry, lengths, numbers, self._seed, labels=self._labels)
        while given:
            index, (carry, extra) = given.popitem()
            block = network.blocks[index]
            if index in sums:
                gradient, sums[index] = sketch_step(block, carry, extra, gradient, sums[index], lengths, kind=kind)
            elif gradient is not None:
                gradient = backward_step(block, carry, extra, gradient)
        self.state = jax.block_until_ready((sums, head))

    def sketch(self, samples: int) -> Sketch:
        """The means, on the host. The devices' sums are freed on the way."""
        sums, head = self.state
        sketch = {}
        for index in self._layers:
            for path, panels in sums.pop(index).items():
                factors = Factors(*(side and to_triangle(side) for side in panels))
                if len(self._passes) > 1 and factors.output is not None:
                    # Of a product only the whole has a scale. As in Sketch B, each side gets the product's trace.
                    factors = Factors(*(_times(side, trace(other)) for side, other in (factors, factors[::-1])))
                sketch[*self._network.block_path(index), *path] = jax.tree.map(lambda side: side / samples, factors)
        if head is not None:
            sketch[[*embedding_layers(self._network.ends)][-1]] = Factors(to_triangle(head) / samples)
        return sketch


def _times(triangle: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return triangle * np.asarray(factor, np.float32)[..., None]
