"""Quantizing a batch of matrices of one shape on one device: rotate them, factorize their sketches, and round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from launcher.lane import LaneError

from ..formats import NumberFormat
from ..runtime.compiled import compiled, compiled_algebra
from ..runtime.mesh import to_host
from ..sketch.blocks import join_outputs, split_outputs
from ..sketch.fisher import Factors
from ..sketch.symmetric import from_triangle
from .grid import Rounded, round_groups
from .prediction import predicted_divergences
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
    return round_groups(groups, format).stored(format)


@compiled_algebra(static_argnames=("block_size", "reorder"))
def factorize(factor: Array, signs: Array | None, damping: float, *, block_size: int, reorder: bool) -> Feedback:
    """Rotates a factor as its side of the matrix is rotated, and factorizes it.

    It is a triangle, a whole matrix, or the triangles of diagonal blocks. The feedback of blocks has an axis for them.
    """

    def of_matrix(matrix: Array, signs: Array | None) -> Feedback:
        return feedback_matrix(rotate(matrix, Signs(signs, signs)), damping, block_size=block_size, reorder=reorder)

    if factor.ndim == 1:
        return of_matrix(from_triangle(factor), signs)
    if factor.shape[0] == factor.shape[1]:
        return of_matrix(factor, signs)
    blocks = factor, None if signs is None else split_outputs(signs, len(factor))
    # One at a time, as the batched Cholesky factorization is made for small matrices.
    return cast(Feedback, jax.lax.map(lambda block: of_matrix(from_triangle(block[0]), block[1]), blocks))


@compiled_algebra(static_argnames=("format", "candidates", "kernels"))
def round_batch(batch: _Stack, signs: Signs, *, format: NumberFormat, candidates: int, kernels: str = "xla") -> Rounded:
    """Rotates each matrix of the batch, and rounds it with error feedback."""

    def round_one(weights: Array, inputs: Feedback, outputs: Feedback | None) -> Rounded:
        def round_rows(rows: Array, outputs: Feedback | None) -> Rounded:
            return round_with_feedback(rows, inputs, outputs, format, candidates, kernels)

        rotated = rotate(weights.astype(jnp.float32), signs)
        if outputs is None or outputs.order.ndim == 1:
            return round_rows(rotated, outputs)
        # No error is fed from one block of outputs to another, so they are rounded side by side.
        return Rounded(*map(join_outputs, jax.vmap(round_rows)(split_outputs(rotated, len(outputs.order)), outputs)))

    return jax.vmap(round_one)(*batch)


@compiled(static_argnames="count")
def _repeat(tree: object, count: int) -> Any:
    """Starts a batch: `count` copies of the tree, stacked along a new first axis."""
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (count, *array.shape)), tree)


@compiled(donate_argnames="stack")
def _store(stack: object, index: int, tree: object) -> Any:
    """Writes the tree into the batch at `index`, in place."""
    return jax.tree.map(lambda arrays, array: jax.lax.dynamic_update_index_in_dim(arrays, array, index, 0), stack, tree)


@compiled()
def _take(batch: Rounded, index: int) -> Rounded:
    return Rounded(*(jax.lax.dynamic_index_in_dim(array, index, keepdims=False) for array in batch))


def working_bytes(outputs: int, inputs: int, *, has_output_factor: bool, blocks: int = 1) -> int:
    """The device memory that `round_batch` takes for each matrix of its batch, with a margin."""
    return 4 * (2 * inputs**2 + has_output_factor * outputs**2 // blocks + 8 * outputs * inputs)


def round_on_device(
    matrices: Sequence[Matrix],
    batch_size: int,
    signs: Signs,
    format: NumberFormat,
    method: Method,
    warn: _Warn,
    on_predictions: Callable[[Array], None] | None = None,
) -> list[Rounded]:
    """Quantizes on the current mesh's device, and leaves the results there.

    It lets go of each matrix before it takes the next, so `matrices` may read them on demand.
    A short batch is padded to `batch_size` with its first matrix, so that nothing new is compiled.
    If the matrices have factors, `on_predictions` is given the batch's `predicted_divergences`.
    """
    results, stack = [], None
    for index, (name, weights, factors) in enumerate(matrices):
        if factors is None:
            results.append(round_to_nearest(weights, signs, format=format))
            continue
        sides = (
            (factors.input, signs.input, format.group_size, method.damping),
            (factors.output, signs.output, 1, method.output_damping),
        )
        item = (
            weights,
            *(None if side[0] is None else damped_feedback(name, *side, method.reorder, warn) for side in sides),
        )
        stack = _repeat(item, count=batch_size) if stack is None else _store(stack, index, item)
        del item, sides, weights, factors
    if stack is not None:
        batch = round_batch(stack, signs, format=format, candidates=method.candidates, kernels=method.kernels)
        if on_predictions is not None:
            on_predictions(predicted_divergences(stack, signs, batch))
        del stack
        results = [_take(batch, index) for index in range(len(matrices))]
    # A weight that is not finite makes its group's scale so too.
    for index, is_finite in enumerate(to_host([_is_finite(result.scales) for result in results])):
        if not is_finite:
            name, weights, _ = matrices[index]
            require_finite(name, np.asarray(weights))
            raise LaneError(f"the error feedback in {name} diverged. Raise it.", key="damping")
    return results


def quantize_batch(
    matrices: Sequence[Matrix], batch_size: int, signs: Signs, format: NumberFormat, method: Method, warn: _Warn
) -> list[Rounded]:
    """`round_on_device`, with the results copied to the host."""
    return to_host(round_on_device(matrices, batch_size, signs, format, method, warn))


@compiled()
def _is_finite(array: Array) -> Array:
    return jnp.isfinite(array).all()


def require_finite(name: str, weights: np.ndarray) -> None:
    if not np.isfinite(weights).all():
        raise LaneError(f"{name} has weights that are not finite. Check the model.")


def damped_feedback(
    name: str, triangle: Any, signs: Any, block_size: int, requested: float, reorder: bool, warn: _Warn
) -> Feedback:
    """Factorizes a factor. If that fails, it raises the damping and tries again, with a warning."""
    damping = requested
    for _ in range(_DAMPING_TRIES):
        feedback = factorize(triangle, signs, damping, block_size=block_size, reorder=reorder)
        if to_host(feedback.exists).all():
            if damping > requested:
                warn(f"{name} needed damping {damping:g} for its Cholesky factor.")
            return feedback
        damping = max(4 * damping, _SMALLEST_RETRY_DAMPING)
    raise LaneError(
        f"the sketch of {name} has no Cholesky factor, even with damping {damping / 4:g}. "
        "It is not finite or not positive semidefinite: calibrate again.",
        key="sketch",
    )
