"""Turning integer matrices into dense ones on the devices, so that only their packed codes have to be sent there."""

import math
from functools import reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from lalamo.compressed.hybrid import HybridMatrix
from lalamo.compressed.int import IntMatrixForInference
from lalamo.weight_matrix import Layout

from ..runtime.compiled import compiled_algebra
from .layers import AnyMatrix, layout_of


def can_dequantize(matrix: AnyMatrix) -> bool:
    """Whether this is an integer matrix, rotated or not. lalamo's other formats are decompressed on the host."""
    if isinstance(matrix, HybridMatrix) and matrix.adapter is None:
        matrix = matrix.quantized
    return isinstance(matrix, IntMatrixForInference)


@compiled_algebra(static_argnames=("dtype", "partition"))
def dequantize(matrix: Any, *, dtype: np.dtype, partition: jax.P) -> Array:
    """What `stored_weights` gives, in `dtype`. Every device has all of `matrix`, and keeps its part of the result."""
    weights: Array = getattr(matrix, "quantized", matrix).astype(jnp.float32).decompress()
    if (signs := getattr(matrix, "incoherence_signs", None)) is not None:
        block = matrix.spec.incoherence_block_size
        weights = _unrotate(_unrotate(weights.mT, signs.output_signs, block).mT, signs.input_signs, block)
    weights = weights.astype(dtype)
    weights = weights.mT if layout_of(matrix) == Layout.INPUT_OUTPUT else weights
    if not any(partition):
        return weights
    return cast(Array, jax.sharding.reshard(weights, jax.NamedSharding(jax.typeof(weights).sharding.mesh, partition)))


def _unrotate(weights: Array, signs: Array | None, block: int) -> Array:
    """Undoes the rotation of the last axis. lalamo's own transform is tied to the host's mesh."""
    if signs is None:
        return weights
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * int(math.log2(block)))
    blocks = weights.reshape(*weights.shape[:-1], -1, block)
    mixed = jnp.matmul(blocks, hadamard, precision=jax.lax.Precision.HIGHEST).reshape(weights.shape)
    return mixed / math.sqrt(block) * signs.astype(weights.dtype)
