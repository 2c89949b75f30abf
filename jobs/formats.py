"""The number format of a quantized matrix. Settings, rounding, packing and training all share this one value."""

from dataclasses import dataclass
from typing import Final

# The value of `bits` that means "leave this matrix as it is".
UNQUANTIZED = 16
# The Hadamard rotation mixes channels in blocks of this size.
ROTATION_BLOCK: Final = 32
# The fields of `NumberFormat` that settings can choose, and that layers.json shows.
FORMAT_KEYS = ("bits", "group_size", "symmetric", "hadamard")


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
