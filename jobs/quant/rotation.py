"""lalamo's incoherence rotation (random signs, then a block Hadamard transform), done as small matrix products."""

import math
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..formats import ROTATION_BLOCK


@cache
def _hadamard_matrix() -> np.ndarray:
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < ROTATION_BLOCK:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return matrix


class Signs(NamedTuple):
    """The random signs for a matrix's rows (outputs) and columns (inputs). A side with None is not rotated."""

    output: Int[Array | np.ndarray, " outputs"] | None
    input: Int[Array | np.ndarray, " inputs"] | None


def _mix(matrix: Array, rows: bool, columns: bool) -> Array:
    """The Hadamard transform, which is its own inverse. It scales last, since 1 and -1 are exact in any dtype."""
    hadamard, (*leading, outputs, inputs) = jnp.asarray(_hadamard_matrix(), matrix.dtype), matrix.shape
    if columns:
        matrix = (matrix.reshape(*leading, outputs, -1, ROTATION_BLOCK) @ hadamard).reshape(matrix.shape)
    if rows:
        blocks = matrix.reshape(*leading, -1, ROTATION_BLOCK, inputs)
        matrix = jnp.einsum("ij,...jn->...in", hadamard, blocks).reshape(matrix.shape)
    return matrix / math.sqrt(ROTATION_BLOCK) ** (rows + columns)


def _signed(matrix: Array, signs: Signs) -> Array:
    if signs.output is not None:
        matrix = matrix * signs.output.astype(matrix.dtype)[:, None]
    return matrix if signs.input is None else matrix * signs.input.astype(matrix.dtype)


def rotate(matrix: Float[Array, "rows columns"], signs: Signs) -> Float[Array, "rows columns"]:
    with jax.default_matmul_precision("highest"):
        return _mix(_signed(matrix, signs), signs.output is not None, signs.input is not None)


def unrotate(matrix: Float[Array, "rows columns"], signs: Signs) -> Float[Array, "rows columns"]:
    return _signed(_mix(matrix, signs.output is not None, signs.input is not None), signs)
