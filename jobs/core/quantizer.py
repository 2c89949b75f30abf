"""Quantizing a batch of matrices of one shape, on one device: rotate, damp and factor, round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from launcher.lane import LaneError

from .grid import Grid, Rounded, round_groups
from .mesh import to_host
from .rotation import Signs, rotate
from .rounding import Feedback, feedback_matrix, round_with_feedback
from .sketch import Factors
from .steps import algebra_step, step
from .symmetric import from_triangle

_DAMPING_TRIES = 6
_SMALLEST_RETRY_DAMPING = 1e-3


class Matrix(NamedTuple):
    name: str
    weights: Any
    # Triangles, or whole matrices. With none, it is rounded to nearest.
    factors: Factors | None


@dataclass(frozen=True)
class Method:
    damping: float
    output_damping: float
    # With none, a group is rounded whole, as lalamo does.
    candidates: int = 0
    reorder: bool = False
    kernels: str = "xla"


@algebra_step(static_argnames="grid")
def nearest_step(weights: Float[Array, "outputs inputs"], signs: Signs, *, grid: Grid) -> Rounded:
    groups = rotate(weights.astype(jnp.float32), signs).reshape(len(weights), -1, grid.group_size)
    return round_groups(groups, grid).stored()


@algebra_step(static_argnames=("block_size", "reorder"))
def factor_step(triangle: Array, signs: Array | None, damping: Any, *, block_size: int, reorder: bool) -> Feedback:
    factor = rotate(from_triangle(triangle) if triangle.ndim == 1 else triangle, Signs(signs, signs))
    return feedback_matrix(factor, damping, block_size=block_size, reorder=reorder)


@algebra_step(static_argnames=("grid", "candidates", "kernels"))
def round_step(
    weights: Float[Array, "batch outputs inputs"],
    signs: Signs,
    inputs: Feedback,
    outputs: Feedback | None,
    *,
    grid: Grid,
    candidates: int,
    kernels: str = "xla",
) -> Rounded:
    def round_one(weights: Array, inputs: Feedback, outputs: Feedback | None) -> Rounded:
        rotated = rotate(weights.astype(jnp.float32), signs)
        return round_with_feedback(rotated, inputs, outputs, grid, candidates, kernels)

    return jax.vmap(round_one)(weights, inputs, outputs)


@step(static_argnames="count")
def _repeat(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (count, *array.shape)), tree)


@step(donate_argnames="stack")
def _store(stack: Any, index: Any, tree: Any) -> Any:
    return jax.tree.map(lambda arrays, array: jax.lax.dynamic_update_index_in_dim(arrays, array, index, 0), stack, tree)


def working_bytes(outputs: int, inputs: int, *, has_output_factor: bool) -> int:
    """What `round_step` takes for each matrix of its batch, with some room."""
    return 4 * (2 * inputs**2 + has_output_factor * outputs**2 + 8 * outputs * inputs)


def quantize_batch(
    matrices: Sequence[Matrix], batch_size: int, signs: Signs, grid: Grid, method: Method, warn: Callable[[str], None]
) -> list[Rounded]:
    """On the device of the current mesh. A short batch is filled with its first matrix, to compile nothing new."""
    if matrices[0].factors is None:
        results = [to_host(nearest_step(matrix.weights, signs, grid=grid)) for matrix in matrices]
    else:
        stack = None
        for index, (name, weights, factors) in enumerate(matrices):
            assert factors is not None
            sides = (
                (factors.input, signs.input, grid.group_size, method.damping),
                (factors.output, signs.output, 1, method.output_damping),
            )
            one = weights, *(None if side[0] is None else _factor(name, *side, method.reorder, warn) for side in sides)
            stack = _repeat(one, count=batch_size) if stack is None else _store(stack, index, one)
        assert stack is not None
        options = {"grid": grid, "candidates": method.candidates, "kernels": method.kernels}
        rounded = to_host(round_step(stack[0], signs, *stack[1:], **options))
        results = [Rounded(*(array[index] for array in rounded)) for index in range(len(matrices))]
    for matrix, result in zip(matrices, results, strict=True):
        if not np.isfinite(result.scales).all():
            raise LaneError(f"the error feedback in {matrix.name} diverged. Raise it.", key="damping")
    return results


def _factor(
    name: str, triangle: Any, signs: Any, block_size: int, asked: float, reorder: bool, warn: Callable[[str], None]
) -> Feedback:
    damping = asked
    for _ in range(_DAMPING_TRIES):
        feedback = factor_step(triangle, signs, damping, block_size=block_size, reorder=reorder)
        if to_host(feedback.exists):
            if damping > asked:
                warn(f"{name} needed damping {damping:g} for its Cholesky factor.")
            return feedback
        damping = max(4 * damping, _SMALLEST_RETRY_DAMPING)
    raise LaneError(
        f"the sketch of {name} has no Cholesky factor, even with damping {damping / 4:g}. "
        "It is not finite or not positive semidefinite: calibrate again.",
        key="sketch",
    )
