"""`grid.looped_pass` as one Pallas kernel, with a GPU thread for each pair of group and candidate grid."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array, Float

from ..formats import NumberFormat
from .codes import nearest_code

# The kernel is unrolled, so its length grows with the square of the group.
WIDEST_GROUP = 32

_THREADS = 128


def unrolled_pass(
    weight: Callable[[int], Array], lower: Callable[..., Array], scale: Array, zero_point: Array, format: NumberFormat
) -> tuple[list[Array], Array | float]:
    """The codes and the cost of one group on one grid.

    `weight(i)` reads a weight. `lower(i, j)` reads the Cholesky factor, in which each entry below the diagonal has been
    divided by its column's pivot.
    """
    inverse = 1 / scale
    cost: Array | float = 0.0
    errors: dict[int, Array] = {}
    codes: list[Array] = []
    for column in reversed(range(format.group_size)):
        target = original = weight(column)
        for later, error in errors.items():
            target = target + error * lower(later, column)
        code = nearest_code(target * inverse + zero_point, format)
        value = (code - zero_point) * scale
        errors[column], residual = original - value, (target - value) * lower(column, column)
        cost += residual * residual
        codes.insert(0, code)
    return codes, cost


def _launch(format: NumberFormat, weights: Array, lower: Array, scales: Array, zero_points: Array) -> Any:
    """Runs the kernel. Groups lie along the last axis of every array, so neighbouring threads read adjacent memory."""
    (size, rows), count = weights.shape, len(scales)

    def body(weights: Ref, lower: Ref, scales: Ref, zero_points: Ref, codes: Ref, costs: Ref) -> None:
        my_rows, grid = pallas.ds(jax.lax.axis_index("rows") * _THREADS, _THREADS), jax.lax.axis_index("grid")

        def load(array: Ref, *index: int | Array) -> Array:
            layout = mosaic_gpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
            return mosaic_gpu.load(array.at[*index, my_rows], layout=layout, optimized=False)

        inputs = partial(load, weights), partial(load, lower), load(scales, grid), load(zero_points, grid)
        row_codes, costs[grid, my_rows] = unrolled_pass(*inputs, format)
        for column, code in enumerate(row_codes):
            codes[column, grid, my_rows] = code

    return mosaic_gpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((size, count, rows), (count, rows))],
        grid=(count, rows // _THREADS),
        grid_names=("grid", "rows"),
        compiler_params=mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane),
    )(weights, lower, scales, zero_points)


@cache
def _for_any_rows(format: NumberFormat) -> Callable[..., tuple[Array, Array]]:
    """The kernel for any leading axes, which it flattens and pads to whole blocks of threads.

    Under `vmap` the new axis is flattened with the others, since one tile has too few groups to fill a block.
    """

    @jax.custom_batching.custom_vmap
    def run(groups: Array, lower: Array, scales: Array, zero_points: Array) -> tuple[Array, Array]:
        shape, count = groups.shape[:-1], math.prod(groups.shape[:-1])

        def rows_last(array: Array) -> Array:
            flat = jnp.moveaxis(array.reshape(count, *array.shape[len(shape) :]), 0, -1)
            return jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, -count % _THREADS)], constant_values=1)

        results = _launch(format, *map(rows_last, (groups, lower, scales, zero_points)))
        codes, costs = (jnp.moveaxis(each[..., :count], -1, 0).reshape(*shape, *each.shape[:-1]) for each in results)
        return codes, costs

    @run.def_vmap
    def _(size: int, are_mapped: list[bool], *arrays: Array) -> tuple[object, tuple[bool, bool]]:
        pairs = zip(arrays, are_mapped, strict=True)
        full = (array if is_mapped else jnp.broadcast_to(array, (size, *array.shape)) for array, is_mapped in pairs)
        return run(*full), (True, True)

    return run


def kernel_pass(
    groups: Float[Array, "*rows group_size"],
    lower: Float[Array, "*rows group_size group_size"],
    scales: Float[Array, "*rows grids"],
    zero_points: Float[Array, "*rows grids"],
    format: NumberFormat,
) -> tuple[Float[Array, "group_size *rows grids"], Float[Array, "*rows grids"]]:
    """Takes and returns the same as `grid.looped_pass`."""
    size, pivots = groups.shape[-1], jnp.diagonal(lower, axis1=-2, axis2=-1)
    lower = jnp.broadcast_to(
        jnp.where(jnp.eye(size, dtype=bool), lower, lower / pivots[..., None, :]), (*groups.shape, size)
    )
    codes, costs = _for_any_rows(format)(groups, lower, scales, zero_points)
    return jnp.moveaxis(codes, -2, 0), costs
