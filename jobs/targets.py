"""The engines that a model can be rounded for, and the grids that each stores. Nothing here imports JAX."""

from dataclasses import replace
from typing import Literal

from .formats import NumberFormat
from .joined import JoinedFormat, MatrixFormat

type Target = Literal["lalamo", "uzu", "gguf", "mlx", "compressed-tensors"]
type GgufType = Literal["q2_k", "q3_k", "q4_0", "q4_1", "iq4_nl", "q4_k", "q5_0", "q5_1", "q5_k", "q6_k", "q8_0"]

# These read lalamo's own folder, and undo its rotation as they run.
NATIVE_TARGETS = ("lalamo", "uzu")
# In these, q, k and v, and up and gate, may each have a format. vLLM joins them again, and needs them to be alike.
TARGETS_WITH_PARTS = ("gguf", "mlx")

_SIGNED = NumberFormat(symmetric=True, signed_scales=True, scale_dtype="float16")
_OFFSET = NumberFormat(float_offset=True, scale_dtype="float16")
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _k_type(grid: NumberFormat, bits: int, group_size: int, multiplier_bits: int) -> NumberFormat:
    return replace(grid, bits=bits, group_size=group_size, multiplier_bits=multiplier_bits, scale_dtype="float32")


# From the smallest to the largest.
GGUF_TYPES: dict[GgufType, NumberFormat] = {
    "q2_k": _k_type(_OFFSET, 2, 16, 4),
    "q3_k": _k_type(_SIGNED, 3, 16, 6),
    "q4_0": _SIGNED,
    "iq4_nl": replace(_SIGNED, levels=_IQ4_LEVELS),
    "q4_k": _k_type(_OFFSET, 4, 32, 6),
    "q4_1": _OFFSET,
    "q5_0": replace(_SIGNED, bits=5),
    "q5_k": _k_type(_OFFSET, 5, 32, 6),
    "q5_1": replace(_OFFSET, bits=5),
    "q6_k": _k_type(_SIGNED, 6, 16, 8),
    # llama.cpp's kernels negate codes, which -128 would not survive.
    "q8_0": NumberFormat(8, symmetric=True, scale_dtype="float16", balanced=True),
}
DEFAULT_GGUF_TYPE: GgufType = "iq4_nl"
# For a matrix whose rows a K type does not divide: the smallest type with blocks of 32 that is no smaller.
GGUF_SUBSTITUTES: dict[GgufType, GgufType] = {
    "q2_k": "iq4_nl",
    "q3_k": "iq4_nl",
    "q4_k": "iq4_nl",
    "q5_k": "q5_0",
    "q6_k": "q8_0",
}
# By `embedding_bits`.
GGUF_EMBEDDING_TYPES: dict[int, GgufType] = {4: "q4_0", 8: "q8_0"}


def gguf_type(format: NumberFormat) -> GgufType | None:
    return next((name for name, grid in GGUF_TYPES.items() if grid == format), None)


def integer_grid(target: Target, bits: int, group_size: int, symmetric: bool | None, hadamard: bool) -> NumberFormat:
    """The grid of any target but GGUF, whose grids go by name. With `symmetric` None, the target decides."""
    if target == "mlx":
        return NumberFormat(bits, group_size, float_offset=True)
    if symmetric is None:
        # uzu takes zero points in codes of 4 bits, and none in codes of 8.
        symmetric = bits == 8 or (target == "uzu" and bits in (5, 6))
    # At 4 and 8 bits, a symmetric grid is lalamo's own, whose scales are positive.
    is_signed = symmetric and bits in (2, 3, 5, 6) and target in NATIVE_TARGETS
    return NumberFormat(bits, group_size, symmetric, hadamard, signed_scales=is_signed)


def stores(target: Target, format: MatrixFormat) -> bool:
    """Whether the target's files can hold a matrix of this format with every value unchanged."""
    if target in NATIVE_TARGETS:
        return True
    if isinstance(format, JoinedFormat):
        return target in TARGETS_WITH_PARTS and all(stores(target, grid) for _, grid in format.parts)
    if target == "gguf":
        return gguf_type(format) is not None
    return format.group_size >= 32 and format == integer_grid(
        target, format.bits, format.group_size, format.symmetric, hadamard=False
    )
