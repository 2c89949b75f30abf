"""The pass through a group as one Pallas kernel, with a thread for each group and grid."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The kernel is unrolled, so its length grows with the square of the group.
WIDEST_GROUP = 32

_THREADS = 128


def unrolled_pass(
    weight: Callable[[int], Any], lower: Callable[[int, int], Any], scale: Any, zero_point: Any, size: int, top: int
) -> tuple[list[Any], Any]:
    """The codes and the cost. `lower` has the pivots on its diagonal, and below it each column over its pivot."""
    inverse, cost = 1 / scale, 0.0
    errors: dict[int, Any] = {}
    codes: list[Any] = []
    for column in reversed(range(size)):
        target = original = weight(column)
        for later, error in errors.items():
            target = target + error * lower(later, column)
        code = jnp.minimum(jnp.maximum(jnp.round(target * inverse + zero_point), 0.0), float(top))
        value = (code - zero_point) * scale
        errors[column], left = original - value, (target - value) * lower(column, column)
        cost += left * left
        codes.insert(0, code)
    return codes, cost


def _launch(top: int, weights: Array, lower: Array, scales: Array, zero_points: Array) -> tuple[Array, Array]:
    """The groups are on the last axis of every array, so that the threads read side by side."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    (size, rows), count = weights.shape, len(scales)

    def body(weights: Any, lower: Any, scales: Any, zero_points: Any, codes: Any, costs: Any) -> None:
        own, grid = pallas.ds(jax.lax.axis_index("rows") * _THREADS, _THREADS), jax.lax.axis_index("grid")

        def load(array: Any, *index: Any) -> Any:
            layout = mosaic_gpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
            return mosaic_gpu.load(array.at[*index, own], layout=layout, optimized=False)

        given = partial(load, weights), partial(load, lower), load(scales, grid), load(zero_points, grid)
        found, costs[grid, own] = unrolled_pass(*given, size, top)
        for column, code in enumerate(found):
            codes[column, grid, own] = code

    return mosaic_gpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((size, count, rows), (count, rows))],
        grid=(count, rows // _THREADS),
        grid_names=("grid", "rows"),
        compiler_params=mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane),
    )(weights, lower, scales, zero_points)


@cache
def _for_any_rows(top: int) -> Any:
    """Under `vmap` the new axis joins the rows, since a tile alone has too few groups to fill a block of threads."""

    @jax.custom_batching.custom_vmap
    def run(groups: Array, lower: Array, scales: Array, zero_points: Array) -> tuple[Array, Array]:
        shape, count = groups.shape[:-1], math.prod(groups.shape[:-1])

        def rows_last(array: Array) -> Array:
            flat = jnp.moveaxis(array.reshape(count, *array.shape[len(shape) :]), 0, -1)
            return jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, -count % _THREADS)], constant_values=1)

        results = _launch(top, *map(rows_last, (groups, lower, scales, zero_points)))
        codes, costs = (jnp.moveaxis(each[..., :count], -1, 0).reshape(*shape, *each.shape[:-1]) for each in results)
        return codes, costs

    @run.def_vmap
    def _(size: int, are_mapped: list[bool], *arrays: Array) -> tuple[Any, tuple[bool, bool]]:
        pairs = zip(arrays, are_mapped, strict=True)
        whole = (array if is_mapped else jnp.broadcast_to(array, (size, *array.shape)) for array, is_mapped in pairs)
        return run(*whole), (True, True)

    return run


def kernel_pass(
    groups: Float[Array, "*rows group_size"],
    lower: Float[Array, "*rows group_size group_size"],
    scales: Float[Array, "*rows grids"],
    zero_points: Float[Array, "*rows grids"],
    top: int,
) -> tuple[Float[Array, "group_size *rows grids"], Float[Array, "*rows grids"]]:
    size, pivots = groups.shape[-1], jnp.diagonal(lower, axis1=-2, axis2=-1)
    lower = jnp.broadcast_to(
        jnp.where(jnp.eye(size, dtype=bool), lower, lower / pivots[..., None, :]), (*groups.shape, size)
    )
    codes, costs = _for_any_rows(top)(groups, lower, scales, zero_points)
    return jnp.moveaxis(codes, -2, 0), costs
