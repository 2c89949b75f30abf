"""lalamo's incoherence rotation, random signs and then a block Hadamard transform, as small matrix products."""

import math
from functools import cache
from typing import Final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

BLOCK_SIZE: Final = 32


@cache
def _hadamard_matrix() -> np.ndarray:
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < BLOCK_SIZE:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return matrix


def hadamard(values: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
    """Its own inverse."""
    blocks = values.reshape(*values.shape[:-1], -1, BLOCK_SIZE)
    # Entries of plus and minus one are exact in any dtype, so the scale comes after the float32 sum.
    mixed = jnp.matmul(blocks, jnp.asarray(_hadamard_matrix(), values.dtype), preferred_element_type=jnp.float32)
    return (mixed / math.sqrt(BLOCK_SIZE)).astype(values.dtype).reshape(values.shape)


def rotate_matrix(
    matrix: Float[Array, "rows columns"], row_signs: Int[Array, " rows"], column_signs: Int[Array, " columns"]
) -> Float[Array, "rows columns"]:
    signed = matrix * row_signs.astype(matrix.dtype)[:, None] * column_signs.astype(matrix.dtype)
    with jax.default_matmul_precision("highest"):
        return hadamard(hadamard(signed).T).T
