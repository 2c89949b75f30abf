"""Packing codes as MLX and compressed-tensors do: a row is one stream of bits, lowest first, cut into 32-bit words."""

import numpy as np
from numpy.typing import DTypeLike

from ..model.lazy import LazyArray
from .shipment import QuantizedTensor


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def packed_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs each row of a matrix of codes, which count from zero. The last word is filled up with zeros."""
    rows, count = codes.shape
    # Eight codes make a whole number of bytes, and 32 a whole number of words.
    eights = np.pad(codes, ((0, 0), (0, -count % 32))).reshape(rows, -1, 8)
    joined = np.zeros(eights.shape[:2], "<u8")
    for place in range(8):
        joined |= eights[..., place].astype("<u8") << np.uint64(bits * place)
    stream = np.ascontiguousarray(joined[..., None].view(np.uint8)[..., :bits]).reshape(rows, -1)
    return stream.view("<u4")[:, : word_count(count, bits)]


def packed_codes(tensor: QuantizedTensor, dtype: DTypeLike) -> LazyArray:
    """A matrix's codes, counted from its grid's lowest, in words of this 32-bit dtype."""
    (rows, columns), format = tensor.shape, tensor.format

    def of_band(codes: np.ndarray) -> np.ndarray:
        return packed_words(codes.reshape(-1, columns) - np.uint8(format.codes[0]), format.bits).view(dtype)

    shape = rows, word_count(columns, format.bits)
    return LazyArray(shape, np.dtype(dtype), lambda: (of_band(np.asarray(band.codes)) for band in tensor.bands()))
