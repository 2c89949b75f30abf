"""The number format of a quantized matrix. Settings, rounding, packing and training all share this one value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from launcher.lane import LaneError

# The value of `bits` that means "leave this matrix as it is".
UNQUANTIZED = 16
# The Hadamard rotation mixes channels in blocks of this size.
ROTATION_BLOCK: Final = 32
# In llama.cpp's K types, the groups of this many weights measure their scales in one unit.
SUPER_BLOCK: Final = 256
# The fields of `NumberFormat` that settings can choose, and that layers.json shows.
FORMAT_KEYS = ("bits", "group_size", "symmetric", "hadamard")

# Upper bounds on what a matrix, and any other array, adds to the header of the safetensors file.
_HEADER_BYTES = {"matrix": 1400, "array": 160}


@dataclass(frozen=True)
class NumberFormat:
    """A grid. A weight is stored as an integer code, and stands for (code - zero point) * scale.

    The codes are numbered as lalamo stores them, in 4 or 8 bits. A narrower grid uses only some of those numbers.
    """

    bits: int = 4
    # How many neighbouring weights of a row share one scale and one zero point.
    group_size: int = 32
    # A symmetric format stores no zero points: each is the middle code.
    symmetric: bool = False
    # Whether the matrix is rotated before it is rounded.
    hadamard: bool = False
    scale_dtype: str = "bfloat16"
    # In place of a whole zero point, a group stores the value of code 0, in the dtype of its scale.
    float_offset: bool = False
    # A symmetric grid has one more level below zero than above it. A negative scale puts that level on the other side.
    signed_scales: bool = False
    # For a symmetric grid that is not uniform: the 2**bits multiples of the scale, ascending, from -128 to 127.
    levels: tuple[int, ...] = ()
    # Whether a symmetric grid leaves out that lowest level.
    balanced: bool = False
    # If not zero, a scale is an integer of this many bits times a float16 unit that its super-block shares, and so is
    # an offset. lalamo holds the products, which are exact in float32.
    multiplier_bits: int = 0

    def __post_init__(self) -> None:
        if self.float_offset if self.symmetric else self.signed_scales or self.levels:
            raise ValueError("a symmetric grid has no offset, and no other has signed scales or a table of levels")
        if self.levels and list(self.levels) != sorted(set(self.levels) & set(range(-128, 128)))[: self.max_code + 1]:
            raise ValueError("the levels must ascend, within -128 to 127, and be no more than the bits can number")

    @property
    def max_code(self) -> int:
        """The number of steps from the grid's lowest level to its highest."""
        return (1 << self.bits) - 1

    @property
    def stored_bits(self) -> int:
        """The width of a code in lalamo's files."""
        return 4 if self.bits <= 4 and not self.levels else 8

    @property
    def middle_code(self) -> int:
        """The zero point of a symmetric grid."""
        return 1 << (self.stored_bits - 1)

    @property
    def codes(self) -> Sequence[int]:
        """The codes that the grid uses, ascending."""
        if self.levels:
            return [self.middle_code + level for level in self.levels]
        lowest = self.middle_code - (1 << (self.bits - 1)) if self.symmetric else 0
        return range(lowest + self.balanced, lowest + self.max_code + 1)

    @property
    def largest_multiplier(self) -> int:
        """The most units that a scale or an offset can be, if the format has units."""
        return (1 << (self.multiplier_bits - self.signed_scales)) - 1

    @property
    def block_size(self) -> int:
        """What the length of a row must be a multiple of."""
        return SUPER_BLOCK if self.multiplier_bits else self.group_size

    @property
    def as_stored(self) -> "NumberFormat":
        """All that lalamo's file says of this grid."""
        return replace(self, bits=self.stored_bits, signed_scales=False, levels=(), balanced=False, multiplier_bits=0)

    @property
    def _group_bits(self) -> int:
        scale_bits = 32 if self.scale_dtype == "float32" else 16
        if self.multiplier_bits:
            scale_bits = self.multiplier_bits + 16 * self.group_size // SUPER_BLOCK
        return scale_bits + (0 if self.symmetric else scale_bits if self.float_offset else self.bits)

    @property
    def bits_per_weight(self) -> float:
        """With the scales and zero points. The rotation's signs come from a fixed seed, and do not count."""
        return self.bits + self._group_bits / self.group_size

    def true_bytes(self, shape: Sequence[int]) -> int:
        """What a matrix would take in lalamo's file if its codes were no wider than the grid needs."""
        *experts, rows, columns = shape
        # lalamo pads the rows of scales and zero points to a multiple of four.
        groups = (rows + -rows % 4) * (columns // self.group_size)
        bits = rows * columns * self.bits + groups * self._group_bits
        return math.prod(experts) * bits // 8 + self.hadamard * 4 * (rows + columns)

    def stored_bytes(self, shape: Sequence[int], value_bytes: int) -> int:
        """With scales, zero points and rotation signs. `value_bytes` is the size of a weight that is left as it is."""
        return math.prod(shape) * value_bytes if self.bits == UNQUANTIZED else self.as_stored.true_bytes(shape)

    def total_bits(self, shape: Sequence[int], value_bytes: int) -> float:
        """What a matrix adds to a model's bits per weight, before that is divided by the number of weights."""
        return math.prod(shape) * (8 * value_bytes if self.bits == UNQUANTIZED else self.bits_per_weight)


def spare_bits(bits_per_weight: float, least_bits: float, weights: int) -> float:
    """What matrices that take `least_bits` leave of `bits_per_weight`. Refuses a target that is too small."""
    if least_bits > bits_per_weight * weights:
        raise LaneError(
            f"the smallest model with these settings takes {math.ceil(least_bits / weights * 100) / 100} bits per "
            "weight, with its scales and zero points. Raise it.",
            key="bits_per_weight",
        )
    return bits_per_weight * weights - least_bits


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
