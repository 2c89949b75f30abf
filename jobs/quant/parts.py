"""Taking the parts of a joined matrix out, to round each on its own grid, and putting their codes together again."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..formats import NumberFormat
from ..joined import JoinedFormat, Part
from ..runtime.compiled import compiled
from ..sketch.blocks import OutputLimits, block_count, output_diagonal, split_outputs
from ..sketch.fisher import Factors
from ..sketch.symmetric import Triangle, side_length, to_triangle
from .packing import Packed, pack_codes, unpack_codes


def blocks_of_part(output_factor: Triangle, part: Part) -> int:
    """The number of blocks in a part's output factor. They are no wider than those of the whole matrix's."""
    shape = OutputLimits(block=side_length(output_factor)).factor_shape(part.rows)
    return shape[0] if shape and len(shape) > 1 else 1


@compiled(static_argnames="part")
def take_part(weights: Float[Array, "outputs inputs"], factors: Factors[Any] | None, *, part: Part) -> tuple[Any, Any]:
    """A part's weights, and its factors as if it had been sketched alone."""
    rows = slice(part.start, part.stop)
    if factors is None:
        return weights[rows], None
    if factors.output is None:
        return weights[rows], Factors(factors.input * (part.rows / len(weights)))
    # Both factors must have the trace of the part's own Fisher matrix.
    diagonal = output_diagonal(factors.output, len(weights))
    share = jnp.where(diagonal.sum() > 0, diagonal[rows].sum() / diagonal.sum(), 1)
    return weights[rows], Factors(factors.input * share, _output_factor(factors.output, len(weights), part))


def _output_factor(whole: Array, outputs: int, part: Part) -> Array:
    """The entries that join two of the part's outputs. Those that `whole` did not keep are zero."""

    def in_blocks(rows: np.ndarray, blocks: int) -> np.ndarray:
        return rows[None] if blocks == 1 else split_outputs(rows, blocks)

    stored = in_blocks(np.arange(outputs), block_count(whole, outputs))
    wanted = in_blocks(np.arange(part.start, part.stop), blocks_of_part(whole, part))
    block, place = (jnp.asarray(each, jnp.uint32) for each in np.divmod(stored.argsort(None)[wanted], stored.shape[1]))
    row, column = (pick(place[:, :, None], place[:, None]) for pick in (jnp.maximum, jnp.minimum))
    entries = whole.reshape(len(stored), -1)[block[:, :, None], row * (row + 1) // 2 + column]
    triangles = to_triangle((jnp.where(block[:, :, None] == block[:, None], entries, 0),))
    return triangles[0] if len(wanted) == 1 else triangles


# The rest works on the host's arrays, and inside a compiled function.


def join_packed(parts: Sequence[Packed], format: JoinedFormat) -> Packed:
    """The whole matrix, on the grid that lalamo's file has."""
    widened = (_widened(packed, grid, format.as_stored) for packed, (_, grid) in zip(parts, format.parts, strict=True))
    return Packed._make(arrays[0].__array_namespace__().concat(arrays) for arrays in zip(*widened, strict=True))


def split_packed(packed: Packed, format: JoinedFormat) -> list[Packed]:
    """Undoes `join_packed`."""
    return [
        narrowed(Packed._make(array[part.start : part.stop] for array in packed), format.as_stored, grid)
        for part, grid in format.parts
    ]


def _widened(packed: Packed, grid: NumberFormat, stored: NumberFormat) -> Packed:
    def for_each_group(values: Any) -> Any:
        repeats = [values.astype(stored.scale_dtype)] * (grid.group_size // stored.group_size)
        return values.__array_namespace__().stack(repeats, axis=-1).reshape(len(values), -1)

    codes, scales = unpack_codes(packed.packed_codes, grid.stored_bits), for_each_group(packed.scales)
    if stored.symmetric:
        codes, offsets = codes + (stored.middle_code - grid.middle_code), _middle_codes(scales, stored)
    else:
        offsets = -grid.middle_code * scales if grid.symmetric else for_each_group(packed.packed_zero_points)
    return Packed(pack_codes(codes, stored.stored_bits), scales, offsets)


def narrowed(packed: Packed, stored: NumberFormat, grid: NumberFormat) -> Packed:
    """Some rows of one part, as they are on its own `grid`."""

    def for_each_group(values: Any) -> Any:
        return values[:, :: grid.group_size // stored.group_size].astype(grid.scale_dtype)

    codes, scales = unpack_codes(packed.packed_codes, stored.stored_bits), for_each_group(packed.scales)
    if stored.symmetric:
        codes = codes - (stored.middle_code - grid.middle_code)
    offsets = _middle_codes(scales, grid) if grid.symmetric else for_each_group(packed.packed_zero_points)
    return Packed(pack_codes(codes, grid.stored_bits), scales, offsets)


def _middle_codes(scales: Any, grid: NumberFormat) -> Any:
    """The packed zero points of a symmetric grid."""
    return pack_codes(scales.__array_namespace__().full_like(scales, grid.middle_code), grid.stored_bits)
