"""Quantizing a batch of matrices of one shape on one device: rotate them, factorize their sketches, and round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from launcher.lane import LaneError

from ..formats import NumberFormat
from ..runtime.compiled import compiled, compiled_algebra
from ..runtime.mesh import to_host
from ..sketch.fisher import Factors
from ..sketch.symmetric import from_triangle
from .grid import Rounded, round_groups
from .rotation import Signs, rotate
from .rounding import Feedback, feedback_matrix, round_with_feedback

_DAMPING_TRIES = 6
_SMALLEST_RETRY_DAMPING = 1e-3

type _Warn = Callable[[str], None]
# The weights, input feedback and output feedback of a batch, each stacked along a first axis.
type _Stack = tuple[Array, Feedback, Feedback | None]


class Matrix(NamedTuple):
    """A matrix to quantize. Its arrays may be on the host or on the device."""

    name: str
    weights: Any
    # As triangles or as whole matrices. Without factors, the matrix is rounded to nearest.
    factors: Factors[Any] | None


@dataclass(frozen=True)
class Method:
    """The options of rounding with error feedback. The `quantize` lane's settings describe them."""

    damping: float
    output_damping: float
    # How many grids each group tries. With zero, no error is fed back inside a group, as in lalamo.
    candidates: int = 0
    reorder: bool = False
    kernels: str = "xla"


@compiled_algebra(static_argnames="format")
def round_to_nearest(weights: Float[Array, "outputs inputs"], signs: Signs, *, format: NumberFormat) -> Rounded:
    groups = rotate(weights.astype(jnp.float32), signs).reshape(len(weights), -1, format.group_size)
    return round_groups(groups, format).stored()


@compiled_algebra(static_argnames=("block_size", "reorder"))
def factorize(triangle: Array, signs: Array | None, damping: float, *, block_size: int, reorder: bool) -> Feedback:
    """Rotates a factor as its side of the matrix is rotated, and factorizes it."""
    factor = rotate(from_triangle(triangle) if triangle.ndim == 1 else triangle, Signs(signs, signs))
    return feedback_matrix(factor, damping, block_size=block_size, reorder=reorder)


@compiled_algebra(static_argnames=("format", "candidates", "kernels"))
def round_batch(batch: _Stack, signs: Signs, *, format: NumberFormat, candidates: int, kernels: str = "xla") -> Rounded:
    """Rotates each matrix of the batch, and rounds it with error feedback."""

    def round_one(weights: Array, inputs: Feedback, outputs: Feedback | None) -> Rounded:
        rotated = rotate(weights.astype(jnp.float32), signs)
        return round_with_feedback(rotated, inputs, outputs, format, candidates, kernels)

    return jax.vmap(round_one)(*batch)


@compiled(static_argnames="count")
def _repeat(tree: object, count: int) -> Any:
    """Starts a batch: `count` copies of the tree, stacked along a new first axis."""
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (count, *array.shape)), tree)


@compiled(donate_argnames="stack")
def _store(stack: object, index: int, tree: object) -> Any:
    """Writes the tree into the batch at `index`, in place."""
    return jax.tree.map(lambda arrays, array: jax.lax.dynamic_update_index_in_dim(arrays, array, index, 0), stack, tree)


def working_bytes(outputs: int, inputs: int, *, has_output_factor: bool) -> int:
    """The device memory that `round_batch` takes for each matrix of its batch, with a margin."""
    return 4 * (2 * inputs**2 + has_output_factor * outputs**2 + 8 * outputs * inputs)


def quantize_batch(
    matrices: Sequence[Matrix], batch_size: int, signs: Signs, format: NumberFormat, method: Method, warn: _Warn
) -> list[Rounded]:
    """Quantizes on the current mesh's device, and returns host arrays.

    A short batch is padded to `batch_size` with its first matrix, so that nothing new is compiled.
    """
    if matrices[0].factors is None:
        results = [to_host(round_to_nearest(matrix.weights, signs, format=format)) for matrix in matrices]
    else:
        stack = None
        for index, (name, weights, factors) in enumerate(matrices):
            assert factors is not None
            sides = (
                (factors.input, signs.input, format.group_size, method.damping),
                (factors.output, signs.output, 1, method.output_damping),
            )
            feedback = (None if side[0] is None else _feedback(name, *side, method.reorder, warn) for side in sides)
            item = weights, *feedback
            stack = _repeat(item, count=batch_size) if stack is None else _store(stack, index, item)
        assert stack is not None
        batch = round_batch(stack, signs, format=format, candidates=method.candidates, kernels=method.kernels)
        rounded = to_host(batch)
        results = [Rounded(*(array[index] for array in rounded)) for index in range(len(matrices))]
    for matrix, result in zip(matrices, results, strict=True):
        if not np.isfinite(result.scales).all():
            raise LaneError(f"the error feedback in {matrix.name} diverged. Raise it.", key="damping")
    return results


def _feedback(
    name: str, triangle: Any, signs: Any, block_size: int, requested: float, reorder: bool, warn: _Warn
) -> Feedback:
    """Factorizes a factor. If that fails, it raises the damping and tries again, with a warning."""
    damping = requested
    for _ in range(_DAMPING_TRIES):
        feedback = factorize(triangle, signs, damping, block_size=block_size, reorder=reorder)
        if to_host(feedback.exists):
            if damping > requested:
                warn(f"{name} needed damping {damping:g} for its Cholesky factor.")
            return feedback
        damping = max(4 * damping, _SMALLEST_RETRY_DAMPING)
    raise LaneError(
        f"the sketch of {name} has no Cholesky factor, even with damping {damping / 4:g}. "
        "It is not finite or not positive semidefinite: calibrate again.",
        key="sketch",
    )
