"""lalamo's incoherence rotation, random signs and then a block Hadamard transform, as small matrix products."""

import math
from functools import cache
from typing import Final, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..inputs.formats import ROTATION_BLOCK

BLOCK_SIZE: Final = ROTATION_BLOCK


@cache
def _hadamard_matrix() -> np.ndarray:
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < BLOCK_SIZE:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return matrix


class Signs(NamedTuple):
    """Of a stored matrix's rows and columns. A side with none is not rotated."""

    output: Int[Array | np.ndarray, " outputs"] | None
    input: Int[Array | np.ndarray, " inputs"] | None


def _mix(matrix: Array, rows: bool, columns: bool) -> Array:
    """Its own inverse. Entries of plus and minus one are exact in any dtype, so the scale comes last."""
    hadamard, (*leading, outputs, inputs) = jnp.asarray(_hadamard_matrix(), matrix.dtype), matrix.shape
    if columns:
        matrix = (matrix.reshape(*leading, outputs, -1, BLOCK_SIZE) @ hadamard).reshape(matrix.shape)
    if rows:
        blocks = matrix.reshape(*leading, -1, BLOCK_SIZE, inputs)
        matrix = jnp.einsum("ij,...jn->...in", hadamard, blocks).reshape(matrix.shape)
    return matrix / math.sqrt(BLOCK_SIZE) ** (rows + columns)


def _signed(matrix: Array, signs: Signs) -> Array:
    if signs.output is not None:
        matrix = matrix * signs.output.astype(matrix.dtype)[:, None]
    return matrix if signs.input is None else matrix * signs.input.astype(matrix.dtype)


def rotate(matrix: Float[Array, "rows columns"], signs: Signs) -> Float[Array, "rows columns"]:
    with jax.default_matmul_precision("highest"):
        return _mix(_signed(matrix, signs), signs.output is not None, signs.input is not None)


def unrotate(matrix: Float[Array, "rows columns"], signs: Signs) -> Float[Array, "rows columns"]:
    return _signed(_mix(matrix, signs.output is not None, signs.input is not None), signs)
