"""The bytes of llama.cpp's quantized blocks. The `gguf` package can decode every type, and encode only a few."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from launcher.lane import LaneError

from ..formats import NumberFormat
from ..quant.grid import Rounded
from ..targets import GGUF_TYPES, GgufType

# An offset has been through a division and a product in float32 since it was a whole multiple of its unit.
_TOLERANCE = 2.0**-20


class _Blocks(NamedTuple):
    """Each array has a row for each block."""

    # Counted from the grid's lowest level.
    codes: np.ndarray
    # The two bytes of the float16 scale and of the float16 offset. In a K type these are the units.
    scale: np.ndarray
    offset: np.ndarray
    # In a K type, how many units each group's scale is, and how many are taken off its weights.
    scale_multipliers: np.ndarray
    offset_multipliers: np.ndarray


def encode(rounded: Rounded, type: GgufType) -> np.ndarray:
    """The bytes of each row."""
    fields = _LAYOUTS[type](_blocks(rounded, GGUF_TYPES[type]))
    return np.concatenate([field.astype(np.uint8) for field in fields], axis=1).reshape(len(rounded.codes), -1)


def _blocks(rounded: Rounded, format: NumberFormat) -> _Blocks:
    numbers = np.zeros(256, np.uint8)
    numbers[list(format.codes)] = np.arange(len(format.codes))
    codes = numbers[np.asarray(rounded.codes)].reshape(-1, format.block_size)
    scales = np.asarray(rounded.scales).reshape(len(codes), -1)
    taken_off = scales * np.asarray(rounded.zero_points).reshape(scales.shape) * format.float_offset
    if not format.multiplier_bits:
        return _Blocks(codes, _half(scales), _half(-taken_off), np.empty(0), np.empty(0))
    (scale, scale_multipliers), (offset, offset_multipliers) = (_factored(each, format) for each in (scales, taken_off))
    return _Blocks(codes, _half(scale), _half(offset), scale_multipliers, offset_multipliers)


def _half(values: np.ndarray) -> np.ndarray:
    return values.astype("<f2").reshape(-1, 1).view(np.uint8)


def _factored(products: np.ndarray, format: NumberFormat) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a float16 unit and the whole numbers that give the row when they are multiplied by it.

    lalamo holds only the products. The largest is some multiple of the unit, and nearly always one of the highest.
    """
    units, multipliers = np.zeros(len(products), np.float32), np.zeros(products.shape, np.int16)
    largest = np.abs(products).max(1)
    waiting = np.flatnonzero(largest)
    for multiplier in range(format.largest_multiplier, 0, -1):
        rows, unit = products[waiting], (largest[waiting] / multiplier).astype(np.float16).astype(np.float32)[:, None]
        whole = np.round(rows / np.maximum(unit, np.finfo(np.float16).smallest_subnormal))
        is_exact = (np.abs(whole * unit - rows) <= _TOLERANCE * np.abs(rows)) & (np.abs(whole) <= multiplier)
        fits = is_exact.all(1)
        units[waiting[fits]], multipliers[waiting[fits]] = unit[fits, 0], whole[fits]
        waiting = waiting[~fits]
    if len(waiting):
        raise LaneError(
            "its scales are not those of the K type that its grids.json names. Quantize it again.", key="model"
        )
    return units, multipliers


def _fields(values: np.ndarray, bits: int, stride: int) -> np.ndarray:
    """Packs the lowest `bits` of each value. Values that are `stride` apart share a byte, the first in its low bits."""
    grouped = (values & ((1 << bits) - 1)).astype(np.uint8).reshape(len(values), -1, 8 // bits, stride)
    packed: np.ndarray = np.zeros_like(grouped[:, :, 0])
    for place in range(8 // bits):
        packed |= grouped[:, :, place] << (bits * place)
    return packed.reshape(len(values), -1)


def _six_bit_pairs(blocks: _Blocks) -> list[np.ndarray]:
    """The twelve bytes of multipliers in Q4_K and Q5_K. The first four groups hold the others' top bits."""
    both = blocks.scale_multipliers, blocks.offset_multipliers
    low_bits = _fields(np.concatenate([each[:, 4:] for each in both], axis=1), 4, 4)
    return [*(each[:, :4] | (each[:, 4:] >> 4 << 6) for each in both), low_bits]


def _q2_k(blocks: _Blocks) -> list[np.ndarray]:
    multipliers = blocks.scale_multipliers | (blocks.offset_multipliers << 4)
    return [multipliers, _fields(blocks.codes, 2, 32), blocks.scale, blocks.offset]


def _q3_k(blocks: _Blocks) -> list[np.ndarray]:
    codes, multipliers = blocks.codes, blocks.scale_multipliers + 32
    packed_multipliers = _fields(multipliers, 4, 8), _fields(multipliers >> 4, 2, 4)
    return [_fields(codes >> 2, 1, 32), _fields(codes, 2, 32), *packed_multipliers, blocks.scale]


def _q4_k(blocks: _Blocks) -> list[np.ndarray]:
    return [blocks.scale, blocks.offset, *_six_bit_pairs(blocks), _fields(blocks.codes, 4, 32)]


def _q5_k(blocks: _Blocks) -> list[np.ndarray]:
    *head, low_bits = _q4_k(blocks)
    return [*head, _fields(blocks.codes >> 4, 1, 32), low_bits]


def _q6_k(blocks: _Blocks) -> list[np.ndarray]:
    return [_fields(blocks.codes, 4, 64), _fields(blocks.codes >> 4, 2, 32), blocks.scale_multipliers, blocks.scale]


def _five_bits(codes: np.ndarray) -> list[np.ndarray]:
    return [_fields(codes >> 4, 1, 1), _fields(codes, 4, 16)]


# The fields of a block, in order.
_LAYOUTS: dict[GgufType, Callable[[_Blocks], list[np.ndarray]]] = {
    "q4_0": lambda blocks: [blocks.scale, _fields(blocks.codes, 4, 16)],
    "iq4_nl": lambda blocks: [blocks.scale, _fields(blocks.codes, 4, 16)],
    "q4_1": lambda blocks: [blocks.scale, blocks.offset, _fields(blocks.codes, 4, 16)],
    "q5_0": lambda blocks: [blocks.scale, *_five_bits(blocks.codes)],
    "q5_1": lambda blocks: [blocks.scale, blocks.offset, *_five_bits(blocks.codes)],
    "q8_0": lambda blocks: [blocks.scale, blocks.codes - np.uint8(127)],
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
