"""Symmetric matrices stored without their upper half: as panels while they are summed, and as triangles on disk."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from lalamo.utils.sharding import LogicalAxis, ShardingConfig

from ..runtime.mesh import axis_size, to_host

# Horizontal bands of a matrix. Each runs from the first column to the end of its own square on the diagonal.
type Panels = tuple[Float[Array, "*experts rows columns"], ...]
# The lower triangle, row by row, as lalamo stores it.
type Triangle = Float[np.ndarray, "*experts entries"]

_MOST_PANELS = 8
_PANEL_ROWS = 192
_ALIGNMENT = 64


def zero_panels(experts: tuple[int, ...], size: int, sharding: ShardingConfig) -> Panels:
    count = min(max(1, size // _PANEL_ROWS), _MOST_PANELS)
    edges = [size * index // count // _ALIGNMENT * _ALIGNMENT for index in range(count)] + [size]

    def zeros(rows: int, columns: int) -> Array:
        axis = None if rows % axis_size(sharding, LogicalAxis.MATRIX) else LogicalAxis.MATRIX
        placed = sharding.resolve_sharding((*[None] * len(experts), axis, None))
        return jnp.zeros((*experts, rows, columns), jnp.float32, out_sharding=placed)

    return tuple(zeros(end - start, end) for start, end in pairwise(edges))


def _rows(panel: Array | np.ndarray) -> slice:
    """Which rows of the whole matrix this panel holds."""
    return slice(panel.shape[-1] - panel.shape[-2], panel.shape[-1])


def add_products(panels: Panels, left: Float[Array, "*experts batch tokens size"], right: Array) -> Panels:
    """Adds left^T right, summed over the batch and the tokens. That sum must be symmetric."""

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

    def part(panel: Array) -> Array:
        mixed = jnp.einsum(
            "...btj,...ij->...bti",
            vectors[..., : panel.shape[-1]],
            _doubled(panel).astype(vectors.dtype),
            preferred_element_type=jnp.float32,
            out_sharding=jax.typeof(vectors).sharding,
        )
        return (mixed * vectors[..., _rows(panel)]).sum(-1)

    return sum(map(part, panels[1:]), part(panels[0]))


def with_unit_norm(panels: Panels) -> Panels:
    """The matrix scaled to a Frobenius norm of one. A zero matrix stays zero."""
    # Divide by the largest entry first, since the squares of a Fisher matrix's entries can leave float32's range.
    largest = jnp.stack([jnp.abs(panel).max((-2, -1), keepdims=True) for panel in panels]).max(0)
    panels = tuple(panel / jnp.where(largest > 0, largest, 1) for panel in panels)
    norm = jnp.sqrt(sum((_doubled(panel) * panel).sum((-2, -1), keepdims=True) for panel in panels))
    return tuple(panel / jnp.maximum(norm, 1) for panel in panels)


def to_triangle(panels: Panels) -> Triangle:
    """Copies the panels to the host, as one triangle."""

    def lower(panel: np.ndarray) -> np.ndarray:
        mask = np.tri(panel.shape[-2], panel.shape[-1], k=_rows(panel).start, dtype=bool)
        return np.reshape(panel[np.broadcast_to(mask, panel.shape)], (*panel.shape[:-2], -1))

    return np.concatenate([lower(np.asarray(to_host(panel))) for panel in panels], axis=-1)


def side_length(triangle: Array | np.ndarray) -> int:
    return math.isqrt(2 * triangle.shape[-1])


def diagonal[Values: (Array, np.ndarray)](triangle: Values) -> Values:
    rows = np.arange(side_length(triangle))
    return triangle[..., rows * (rows + 3) // 2]


def trace(triangle: Triangle) -> np.ndarray:
    return np.asarray(diagonal(triangle).sum(-1, dtype=np.float64))


def _mirrored(rows: Array) -> Array:
    return jnp.tril(rows) + jnp.tril(rows, -1).T


def from_panels(panels: Panels) -> Float[Array, "size size"]:
    size = panels[-1].shape[-1]
    return _mirrored(jnp.concatenate([jnp.pad(panel, ((0, 0), (0, size - panel.shape[-1]))) for panel in panels]))


def from_triangle(triangle: Float[Array, " entries"]) -> Float[Array, "size size"]:
    size = side_length(triangle)
    starts = jnp.asarray(np.arange(size) * (np.arange(size) + 1) // 2, jnp.uint32)
    # Each slice runs past the end of its row into the next ones. `_mirrored` discards that excess.
    return _mirrored(jax.vmap(lambda start: jax.lax.dynamic_slice(triangle, (start,), (size,)))(starts))
