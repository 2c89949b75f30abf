"""The quantized matrices that the refit and training start from. They stay packed until they are on the devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from lalamo.modules import Decoder

from ..formats import NumberFormat
from ..model.layers import AnyMatrix, LayerPath, linear_layers
from ..quant.grid import Rounded
from ..quant.packing import Packed, format_of, is_integer_matrix, pack, stored_signs
from ..quant.rotation import Signs
from ..runtime.compiled import placeholder_array


class Start(NamedTuple):
    # On the host, or still in the model's file.
    packed: Packed
    signs: Signs
    format: NumberFormat


type Starts = Mapping[LayerPath, Start]


def stored_starts(decoder: Decoder) -> Starts:
    """A model's integer matrices. Their codes are not read yet."""
    return {path: _stored_start(matrix) for path, matrix in linear_layers(decoder).items() if is_integer_matrix(matrix)}


def _stored_start(matrix: AnyMatrix) -> Start:
    inner: Any = getattr(matrix, "quantized", matrix)
    format, zero_points = format_of(matrix), inner.packed_zero_points
    if zero_points is None:
        # A symmetric grid stores none. Each is the middle code, so one packed row stands for them all.
        *rows, groups = inner.scales.shape
        middle = np.full(groups, format.max_code // 2 + 1, np.uint8)
        row = pack(Rounded._make((middle[:, None], middle, middle)), format).packed_zero_points
        zero_points = np.broadcast_to(row, (*rows, len(row)))
    packed = Packed(inner.packed_weights, inner.scales, zero_points)
    return Start(packed, stored_signs(matrix) or Signs(None, None), format)


def placeholder_start(shape: tuple[int, ...], format: NumberFormat) -> Start:
    """A quantized matrix of this shape that takes no memory, for rehearsals."""
    *rows, columns = shape
    groups = columns // format.group_size
    codes = np.zeros((groups, format.group_size), np.uint8)
    row = pack(Rounded._make((codes, codes[:, 0], codes[:, 0])), format)
    packed = jax.tree.map(lambda array: placeholder_array((*rows, len(array)), array.dtype), row)
    signs = (placeholder_array((size,), np.int32) if format.hadamard else None for size in shape[-2:])
    return Start(packed, Signs(*signs), format)
