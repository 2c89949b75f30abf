"""The quantized matrices that the refit and training start from. They stay packed until they are on the devices."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
from lalamo.modules import Decoder

from ..joined import MatrixFormat
from ..model.layers import LayerPath, linear_layers
from ..outputs.grids import Grids
from ..quant.grid import Rounded
from ..quant.packing import Packed, integer_formats, pack, stored_arrays, stored_signs
from ..quant.rotation import Signs
from ..runtime.compiled import placeholder_array


class Start(NamedTuple):
    # On the host, or still in the model's file.
    packed: Packed
    signs: Signs
    format: MatrixFormat


type Starts = Mapping[LayerPath, Start]


def stored_starts(decoder: Decoder, grids: Grids = MappingProxyType({})) -> Starts:
    """A model's integer matrices, given the `grids` of its folder. Their codes are not read yet."""
    matrices = linear_layers(decoder)
    return {
        path: Start(stored_arrays(matrices[path]), stored_signs(matrices[path]) or Signs(None, None), format)
        for path, format in integer_formats(matrices, grids).items()
    }


def placeholder_start(shape: tuple[int, ...], format: MatrixFormat) -> Start:
    """A quantized matrix of this shape that takes no memory, for rehearsals."""
    (*rows, columns), stored = shape, format.as_stored
    groups = columns // stored.group_size
    codes = np.zeros((groups, stored.group_size), np.uint8)
    row = pack(Rounded._make((codes, np.ones(groups, np.float32), codes[:, 0])), stored)
    packed = jax.tree.map(lambda array: placeholder_array((*rows, len(array)), array.dtype), row)
    signs = (placeholder_array((size,), np.int32) if stored.hadamard else None for size in shape[-2:])
    return Start(packed, Signs(*signs), format)
