"""Symmetric matrices stored without their upper half: as panels while they are summed, and then as triangles.

A matrix that is narrower than the vectors it is used with is block-diagonal, as `blocks.py` describes.
"""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from lalamo.utils.sharding import LogicalAxis, ShardingConfig

from ..runtime.mesh import axis_size

# Horizontal bands of a matrix. Each runs from the first column to the end of its own square on the diagonal.
type Panels = tuple[Float[Array, "*experts rows columns"], ...]
# The lower triangle, row by row, as lalamo stores it.
type Triangle = Float[Array | np.ndarray, "*experts entries"]

_MOST_PANELS = 8
_PANEL_ROWS = 192
_ALIGNMENT = 64


def zero_panels(
    experts: tuple[int, ...], size: int, sharding: ShardingConfig, *, split_experts: bool = False
) -> Panels:
    """Where `sharding` splits matrices, the devices share out the rows, or with `split_experts` the first axis."""
    count = min(max(1, size // _PANEL_ROWS), _MOST_PANELS)
    edges = [size * index // count // _ALIGNMENT * _ALIGNMENT for index in range(count)] + [size]

    def zeros(rows: int, columns: int) -> Array:
        axis = None if rows % axis_size(sharding, LogicalAxis.MATRIX) else LogicalAxis.MATRIX
        axes = (LogicalAxis.MIXTURE, *[None] * len(experts)) if split_experts else (*[None] * len(experts), axis)
        return jnp.zeros((*experts, rows, columns), jnp.float32, out_sharding=sharding.resolve_sharding((*axes, None)))

    return tuple(zeros(end - start, end) for start, end in pairwise(edges))


def _rows(panel: Array | np.ndarray) -> slice:
    """Which rows of the whole matrix this panel holds."""
    return slice(panel.shape[-1] - panel.shape[-2], panel.shape[-1])


def _in_blocks(vectors: Float[Array, "*experts batch tokens size"], panels: Panels) -> Array:
    """For a block-diagonal matrix, each block's part of the vectors, along a new axis before the batch."""
    if (blocks := vectors.shape[-1] // panels[-1].shape[-1]) == 1:
        return vectors
    # Under tensor parallelism a block's outputs lie on several devices. What cuDNN returns has no mesh at all.
    if not (sharding := jax.typeof(vectors).sharding).mesh.empty:
        vectors = jax.sharding.reshard(vectors, sharding.update(spec=jax.P(*sharding.spec[: vectors.ndim - 1], None)))
    halves = jnp.moveaxis(vectors.reshape(*vectors.shape[:-1], 2, blocks, -1), -2, -5)
    return halves.reshape(*halves.shape[:-2], -1)


def add_products(panels: Panels, left: Float[Array, "*experts batch tokens size"], right: Array) -> Panels:
    """Adds left^T right, summed over the batch and the tokens. That sum must be symmetric."""
    left, right = _in_blocks(left, panels), _in_blocks(right, panels)

    def product(panel: Array) -> Array:
        return jnp.einsum(
            "...bti,...btj->...ij",
            left[..., _rows(panel)],
            right[..., : panel.shape[-1]],
            preferred_element_type=jnp.float32,
            out_sharding=jax.typeof(panel).sharding,
        )

    return tuple(panel + product(panel) for panel in panels)


def _doubled(panel: Array) -> Array:
    """Doubles the entries left of the panel's diagonal square, as each also stands for its mirror image."""
    return panel * jnp.where(jnp.arange(panel.shape[-1]) < _rows(panel).start, 2, 1)


def quadratic_form(panels: Panels, vectors: Float[Array, "*experts batch tokens size"]) -> Array:
    """v^T H v for each vector."""
    axes, vectors = vectors.ndim, _in_blocks(vectors, panels)

    def part(panel: Array) -> Array:
        mixed = jnp.einsum(
            "...btj,...ij->...bti",
            vectors[..., : panel.shape[-1]],
            _doubled(panel).astype(vectors.dtype),
            preferred_element_type=jnp.float32,
            out_sharding=jax.typeof(vectors).sharding,
        )
        return (mixed * vectors[..., _rows(panel)]).sum(-1)

    total = sum(map(part, panels[1:]), part(panels[0]))
    return total if vectors.ndim == axes else total.sum(-3)


def with_unit_norm(panels: Panels, expert_axes: int = 0) -> Panels:
    """The matrix, or that of each expert, scaled to a Frobenius norm of one. A zero matrix stays zero."""
    axes = tuple(range(expert_axes, panels[0].ndim))
    # Divide by the largest entry first, since the squares of a Fisher matrix's entries can leave float32's range.
    largest = jnp.stack([jnp.abs(panel).max(axes, keepdims=True) for panel in panels]).max(0)
    panels = tuple(panel / jnp.where(largest > 0, largest, 1) for panel in panels)
    norm = jnp.sqrt(sum((_doubled(panel) * panel).sum(axes, keepdims=True) for panel in panels))
    return tuple(panel / jnp.maximum(norm, 1) for panel in panels)


def to_triangle(panels: Panels) -> Float[Array, "*experts entries"]:
    """The panels as one triangle, which is whole on every device."""

    def first_entry(row: Array) -> Array:
        return row * (row + 1) // 2

    def lower(panel: Array) -> Array:
        rows, whole = _rows(panel), jax.typeof(panel).sharding.update(spec=jax.P(*[None] * panel.ndim))
        entries = jax.lax.iota(jnp.uint32, math.comb(rows.stop + 1, 2) - (skipped := math.comb(rows.start + 1, 2)))
        entries += np.uint32(skipped)
        # The float32 root can miss an entry's row by one.
        row = jnp.sqrt(2 * entries.astype(jnp.float32)).astype(jnp.uint32)
        row = row - (first_entry(row) > entries) + (first_entry(row + 1) <= entries)
        places = (row - rows.start) * rows.stop + entries - first_entry(row)
        panel = panel if whole.mesh.empty else jax.sharding.reshard(panel, whole)
        return panel.reshape(*panel.shape[:-2], -1).at[..., places].get(mode="promise_in_bounds")

    return jnp.concatenate([lower(panel) for panel in panels], axis=-1)


def side_length(triangle: Array | np.ndarray) -> int:
    return math.isqrt(2 * triangle.shape[-1])


def diagonal[Values: (Array, np.ndarray)](triangle: Values) -> Values:
    rows = np.arange(side_length(triangle))
    return triangle[..., rows * (rows + 3) // 2]


def trace(triangle: Triangle) -> np.ndarray:
    return np.asarray(diagonal(np.asarray(triangle)).astype(np.float64).sum(-1))


def _mirrored(rows: Array) -> Array:
    return jnp.tril(rows) + jnp.tril(rows, -1).T


def from_panels(panels: Panels) -> Float[Array, "size size"]:
    size = panels[-1].shape[-1]
    return _mirrored(jnp.concatenate([jnp.pad(panel, ((0, 0), (0, size - panel.shape[-1]))) for panel in panels]))


def from_triangle(triangle: Float[Array, " entries"]) -> Float[Array, "size size"]:
    size, triangle = side_length(triangle), triangle.astype(jnp.float32)
    starts = jnp.asarray(np.arange(size) * (np.arange(size) + 1) // 2, jnp.uint32)
    # Each slice runs past the end of its row into the next ones. `_mirrored` discards that excess.
    return _mirrored(jax.vmap(lambda start: jax.lax.dynamic_slice(triangle, (start,), (size,)))(starts))
