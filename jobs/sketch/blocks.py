"""Block-diagonal output factors, which make the sketch of a wide matrix smaller and its rounding quicker.

The outputs are divided into blocks, and the factor keeps no entry that joins two blocks. Each block takes one stretch
of outputs from the first half, and the same stretch from the second. In a joined up and gate projection, that keeps
together the two outputs that are multiplied. Such a factor has one more leading axis, after that of the experts.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from ..formats import ROTATION_BLOCK
from .symmetric import diagonal, side_length


class OutputLimits(NamedTuple):
    """How much of each output factor a sketch keeps."""

    # A matrix with more outputs gets no output factor.
    widest: float = math.inf
    # A matrix with more outputs gets a block-diagonal one.
    block: float = math.inf

    def factor_shape(self, outputs: int) -> tuple[int, ...] | None:
        """(size,) for a whole factor, (blocks, size) for a block-diagonal one, and None for no factor.

        The blocks are equal, and must not cut a block of the rotation. If that cannot be done, the factor is whole.
        """
        if outputs > self.widest:
            return None
        units, rest = divmod(outputs, 2 * ROTATION_BLOCK)
        counts = (count for count in range(1, units + 1) if units % count == 0 and outputs // count <= self.block)
        count = 1 if rest else next(counts, units)
        return (outputs,) if count == 1 else (count, outputs // count)


def split_outputs[Values: (Array, np.ndarray)](values: Values, blocks: int) -> Values:
    """Turns (outputs, ...) into (blocks, outputs of a block, ...)."""
    return values.reshape(2, blocks, -1, *values.shape[1:]).swapaxes(0, 1).reshape(blocks, -1, *values.shape[1:])


def join_outputs[Values: (Array, np.ndarray)](values: Values) -> Values:
    """Undoes `split_outputs`."""
    return values.reshape(len(values), 2, -1, *values.shape[2:]).swapaxes(0, 1).reshape(-1, *values.shape[2:])


def block_count(triangle: Array | np.ndarray, outputs: int) -> int:
    """The number of blocks in a stored output factor, which is one for a whole factor."""
    return outputs // side_length(triangle)


def output_diagonal[Values: (Array, np.ndarray)](triangle: Values, outputs: int) -> Values:
    """The float32 diagonal of one matrix's output factor, whole or in blocks, in the order of the outputs."""
    entries = diagonal(triangle).astype(np.float32)
    return entries if block_count(triangle, outputs) == 1 else join_outputs(entries)
