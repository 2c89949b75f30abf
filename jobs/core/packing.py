"""Between our codes and scales and lalamo's quantized matrices, exactly and on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from lalamo.compressed.hybrid import HybridMatrix, HybridSpec, IncoherenceProcessingMode, IncoherenceSigns
from lalamo.compressed.int import IntMatrixForInference, IntSpec
from lalamo.weight_matrix import Layout, WeightMatrix

from .grid import Grid, Rounded
from .mesh import on_host
from .rotation import BLOCK_SIZE

# lalamo's own key. Matrices of one size then share their signs, which lets an engine fuse the rotations.
_SIGNS_SEED = 42


class Signs(NamedTuple):
    output: Int[Array | np.ndarray, " outputs"]
    input: Int[Array | np.ndarray, " inputs"]


class Quantized(NamedTuple):
    """`rounded` is the rotated matrix if there are `signs`."""

    rounded: Rounded
    signs: Signs | None
    grid: Grid


def rotation_signs(outputs: int, inputs: int) -> Signs:
    with on_host() as host:
        mode = IncoherenceProcessingMode.INPUT_OUTPUT
        signs = IncoherenceSigns.random_init(inputs, outputs, mode, jax.random.key(_SIGNS_SEED), host)
    return Signs(np.asarray(signs.output_signs), np.asarray(signs.input_signs))


def to_lalamo(quantized: Quantized, *, is_sharded: bool) -> WeightMatrix:
    """`compress` would fit new scales to the rounded weights, so the codes go in packed."""
    codes, scales, zero_points = map(np.asarray, quantized.rounded)
    grid, signs = quantized.grid, quantized.signs
    spec = IntSpec(bits=4 if grid.bits == 4 else 8, group_size=grid.group_size, is_symmetric=grid.symmetric)
    with on_host() as host:
        matrix = spec.from_packed_parameters(
            packed_weights=_pack(codes.reshape(len(codes), -1), grid.bits),
            scales=jnp.asarray(scales.astype(jnp.dtype(grid.scale_dtype))),
            packed_zero_points=None if grid.symmetric else _pack(zero_points, grid.bits),
            sharding_config=host,
            is_sharded=is_sharded,
        )
        if signs is None:
            return matrix
        return HybridMatrix(
            spec=HybridSpec(spec, adapter_spec=None, incoherence_block_size=BLOCK_SIZE),
            sharding_config=host,
            is_sharded=is_sharded,
            quantized=matrix,
            adapter=None,
            incoherence_signs=IncoherenceSigns(jnp.asarray(signs.input), jnp.asarray(signs.output)),
        )


def from_lalamo(matrix: WeightMatrix) -> Quantized | None:
    """None for a matrix that is not in a form that `to_lalamo` writes."""
    signs = None
    if isinstance(matrix, HybridMatrix):
        if matrix.spec != HybridSpec(matrix.spec.quantization_spec, None, BLOCK_SIZE) or not matrix.incoherence_signs:
            return None
        stored = matrix.incoherence_signs
        signs, matrix = Signs(np.asarray(stored.output_signs), np.asarray(stored.input_signs)), matrix.quantized
    if not isinstance(matrix, IntMatrixForInference) or matrix.spec.layout != Layout.OUTPUT_INPUT:
        return None
    grid = Grid(matrix.spec.bits, matrix.spec.group_size, matrix.spec.is_symmetric, matrix.scales.dtype.name)
    scales: Any = np.asarray(matrix.scales).astype(np.float32)
    if matrix.packed_zero_points is None:
        zero_points: Any = np.full_like(scales, grid.top // 2 + 1)
    else:
        zero_points = _unpack(matrix.packed_zero_points, grid.bits)[:, : scales.shape[1]]
    codes = _unpack(matrix.packed_weights, grid.bits).reshape(*scales.shape, grid.group_size)
    return Quantized(Rounded(codes, scales, zero_points), signs, grid)


def _pack(values: np.ndarray, bits: int) -> Array:
    values = values.astype(np.uint8)
    if bits == 4:
        values = np.pad(values, ((0, 0), (0, values.shape[1] % 2)))
        values = values[:, 0::2] | (values[:, 1::2] << 4)
    return jnp.asarray(values)


def _unpack(packed: Array, bits: int) -> Any:
    values = np.asarray(packed)
    if bits == 4:
        values = np.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1)
    return values
