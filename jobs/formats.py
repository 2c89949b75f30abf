"""The number format of a quantized matrix. Settings, rounding, packing and training all share this one value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from launcher.lane import LaneError

# The value of `bits` that means "leave this matrix as it is".
UNQUANTIZED = 16
# The Hadamard rotation mixes channels in blocks of this size.
ROTATION_BLOCK: Final = 32
# The fields of `NumberFormat` that settings can choose, and that layers.json shows.
FORMAT_KEYS = ("bits", "group_size", "symmetric", "hadamard")

# Upper bounds on what a matrix, and any other array, adds to the header of the safetensors file.
_HEADER_BYTES = {"matrix": 1400, "array": 160}


@dataclass(frozen=True)
class NumberFormat:
    """A weight is stored as an integer code, and stands for (code - zero point) * scale."""

    bits: int = 4
    # How many neighbouring weights of a row share one scale and one zero point.
    group_size: int = 32
    # A symmetric format stores no zero points: each is the middle code.
    symmetric: bool = False
    # Whether the matrix is rotated before it is rounded.
    hadamard: bool = False
    scale_dtype: str = "bfloat16"

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    def stored_bytes(self, shape: Sequence[int], value_bytes: int) -> int:
        """With scales, zero points and rotation signs. `value_bytes` is the size of a weight that is left as it is."""
        *experts, rows, columns = shape
        if self.bits == UNQUANTIZED:
            return math.prod(shape) * value_bytes
        # lalamo pads the rows of scales and zero points to a multiple of four.
        groups = (rows + -rows % 4) * (columns // self.group_size)
        bits = rows * columns * self.bits + groups * (16 + (not self.symmetric) * self.bits)
        return math.prod(experts) * bits // 8 + self.hadamard * 4 * (rows + columns)


def spare_bytes(size_mib: float, weight_bytes: int, matrices: int, arrays: int) -> float:
    """What a file with these weights and its header leaves of `size_mib`. Refuses a size that is too small."""
    smallest = weight_bytes + _HEADER_BYTES["matrix"] * matrices + _HEADER_BYTES["array"] * arrays
    if smallest > size_mib * 2**20:
        raise LaneError(
            f"the smallest model with these settings takes {math.ceil(smallest / 2**20 * 100) / 100} MiB. "
            "Raise it, or lower embedding_bits.",
            key="size_mib",
        )
    return size_mib * 2**20 - smallest
