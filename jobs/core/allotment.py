"""Choosing each layer's bits and group size to meet a size, where they lower the predicted KL most."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from lalamo.compressed.int import IntSpec
from lalamo.modules import Decoder

from launcher.lane import LaneError

from ..inputs.formats import UNQUANTIZED, Format
from .forward import LayerPath
from .model import stored_weights
from .sketch_store import Sketch
from .symmetric import trace

# More than a matrix's or an array's entries in the file's header take.
_HEADER_BYTES = {"matrix": 1400, "array": 160}


def stored_bytes(matrix: Any, stored: Format) -> int:
    *experts, rows, columns = matrix.shape
    if stored.bits == UNQUANTIZED:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(matrix))
    # lalamo pads the rows of scales and zero points to a multiple of four.
    groups = (rows + -rows % 4) * (columns // stored.group_size)
    bits = rows * columns * stored.bits + groups * (16 + (not stored.is_symmetric) * stored.bits)
    return math.prod(experts) * bits // 8 + stored.hadamard * 4 * (rows + columns)


def _sensitivity(matrix: Any, input_factor: np.ndarray) -> float:
    """Twice the KL for errors as large as the weights. The trace of either factor is that of the Fisher matrix."""
    power = np.square(stored_weights(matrix), dtype=np.float32).mean((-2, -1))
    return float((trace(input_factor) * power).sum())


def _distortion(stored: Format) -> float:
    if stored.bits == UNQUANTIZED:
        return 0
    return IntSpec(4 if stored.bits == 4 else 8, stored.group_size, stored.is_symmetric).distortion


def allot(
    decoder: Decoder,
    matrices: Mapping[LayerPath, Any],
    options: Mapping[LayerPath, Sequence[Format]],
    sketch: Sketch,
    size_mib: float,
) -> dict[LayerPath, Format]:
    """Starts from the smallest option of each matrix, and then always buys the most KL for a byte."""
    sizes = {path: {each: stored_bytes(matrices[path], each) for each in options[path]} for path in options}
    found = {path: min(sizes[path], key=sizes[path].__getitem__) for path in options}
    leaves = jax.tree.leaves(decoder)
    others = sum(leaf.nbytes for leaf in leaves) - sum(leaf.nbytes for leaf in jax.tree.leaves(list(matrices.values())))
    header = _HEADER_BYTES["matrix"] * len(matrices) + _HEADER_BYTES["array"] * len(leaves)
    smallest = others + header + sum(sizes[path][found[path]] for path in found)
    if (room := size_mib * 2**20 - smallest) < 0:
        raise LaneError(
            f"the smallest model with these settings takes {math.ceil(smallest / 2**20 * 100) / 100} MiB. "
            "Raise it, or lower embedding_bits.",
            key="size_mib",
        )
    weights = {path: _sensitivity(matrices[path], sketch[path].input) for path in options if len(options[path]) > 1}
    offers: list[tuple[float, LayerPath, int, int]] = []

    def offer(path: LayerPath) -> None:
        for index, option in enumerate(options[path]):
            gain = weights[path] * (_distortion(found[path]) - _distortion(option))
            if gain > 0:
                cost = sizes[path][option] - sizes[path][found[path]]
                heapq.heappush(offers, (-gain / max(1, cost), path, index, options[path].index(found[path])))

    for path in weights:
        offer(path)
    while offers:
        _, path, index, replaced = heapq.heappop(offers)
        cost = sizes[path][options[path][index]] - sizes[path][found[path]]
        if options[path][replaced] == found[path] and cost <= room:
            found[path], room = options[path][index], room - cost
            offer(path)
    return found
