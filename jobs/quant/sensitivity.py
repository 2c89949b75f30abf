"""How much KL the rounding errors of a matrix will cost, known before it is rounded."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..formats import ROTATION_BLOCK
from ..joined import Part
from ..model.layers import AnyMatrix, stored_weights
from ..runtime.compiled import compiled_algebra
from ..runtime.mesh import local_devices, on_device, put, to_host
from ..sketch.blocks import output_diagonal
from ..sketch.fisher import Factors
from ..sketch.symmetric import Triangle
from .packing import rotation_signs
from .parts import take_part
from .prediction import error_costs
from .quantizer import damped_feedback
from .rotation import Signs, rotate


class Feeding(NamedTuple):
    """How errors are going to be fed back. The damping is None for a side on which they are not."""

    damping: float | None = None
    output_damping: float | None = None
    reorder: bool = False


def sensitivity(
    name: str, matrix: AnyMatrix, factors: Factors[Triangle], part: Part | None, is_rotated: bool, feeding: Feeding
) -> float:
    """Twice the predicted KL of a matrix or of one part, if each group's errors were as large as its weights."""
    total, arrays = 0.0, (stored_weights(matrix), factors)
    for expert in np.ndindex(*matrix.shape[:-2]):
        with on_device(local_devices()[0]) as sharding:
            weights, own = jax.tree.map(lambda array, index=expert: put(array[index], sharding), arrays)
            if part:
                weights, own = take_part(weights, own, part=part)
            signs = rotation_signs(*weights.shape, hadamard=is_rotated)
            costs = (
                _fed_costs(name, own.input, signs.input, feeding.damping, feeding.reorder),
                _fed_costs(name, own.output, signs.output, feeding.output_damping, feeding.reorder),
            )
            total += float(to_host(_weighted_power(weights, signs, own, *costs)))
    return max(total, 0)


def _fed_costs(name: str, factor: Any, signs: Any, damping: float | None, reorder: bool) -> Array | None:
    if factor is None or damping is None:
        return None
    # The rounding warns later of any factor that needs more damping.
    return error_costs(damped_feedback(name, factor, signs, 1, damping, reorder, lambda _: None))


@compiled_algebra()
def _weighted_power(
    weights: Float[Array, "outputs inputs"],
    signs: Signs,
    factors: Factors[Any],
    column_costs: Array | None,
    row_costs: Array | None,
) -> Float[Array, ""]:
    """The squared weights, each times the costs of its row and of its group's columns."""
    rows, columns = weights.shape
    if column_costs is None:
        column_costs = output_diagonal(factors.input, columns)
    diagonal = jnp.ones(rows) if factors.output is None else output_diagonal(factors.output, rows)
    power = jnp.square(rotate(weights.astype(jnp.float32), signs)).reshape(rows, -1, ROTATION_BLOCK).mean(-1)
    total = (diagonal if row_costs is None else row_costs) @ power @ column_costs.reshape(-1, ROTATION_BLOCK).sum(-1)
    return jnp.where(diagonal.sum() > 0, total / diagonal.sum(), 0)
