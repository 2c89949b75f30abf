"""Between our codes and scales and lalamo's quantized matrices, exactly and on the host."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from lalamo.compressed.hybrid import HybridMatrix, HybridSpec, IncoherenceProcessingMode, IncoherenceSigns
from lalamo.compressed.int import IntMatrixForInference, IntSpec
from lalamo.weight_matrix import Layout, WeightMatrix

from ..inputs.formats import Format
from .grid import Grid, Rounded
from .mesh import on_host
from .rotation import BLOCK_SIZE, Signs

# lalamo's own key. Matrices of one size then share their signs, which lets an engine fuse the rotations.
_SIGNS_SEED = 42


class Quantized(NamedTuple):
    """`rounded` is the matrix as it is stored, and so after the rotation by `signs`."""

    rounded: Rounded
    signs: Signs
    grid: Grid


@cache
def rotation_signs(rows: int, columns: int, *, hadamard: bool, is_embedding: bool = False) -> Signs:
    """Tokens cannot be mixed, so an embedding is rotated in its channels alone."""
    if not hadamard:
        return Signs(None, None)
    with on_host() as host:
        mode = IncoherenceProcessingMode.INPUT_OUTPUT
        signs = IncoherenceSigns.random_init(columns, rows, mode, jax.random.key(_SIGNS_SEED), host)
    return Signs(None if is_embedding else np.asarray(signs.output_signs), np.asarray(signs.input_signs))


def grid_of(stored: Format) -> Grid:
    return Grid(stored.bits, stored.group_size, stored.is_symmetric)


def layout_of(matrix: Any) -> Layout:
    return getattr(matrix, "quantized", matrix).spec.layout


def to_lalamo(quantized: Quantized, *, is_sharded: bool, layout: Layout = Layout.OUTPUT_INPUT) -> WeightMatrix:
    """`compress` would fit new scales to the rounded weights, so the codes go in packed."""
    codes, scales, zero_points = map(np.asarray, quantized.rounded)
    grid = quantized.grid
    spec = IntSpec(4 if grid.bits == 4 else 8, grid.group_size, grid.symmetric, layout)
    outputs, inputs = quantized.signs if layout == Layout.OUTPUT_INPUT else quantized.signs[::-1]
    with on_host() as host:
        matrix = spec.from_packed_parameters(
            packed_weights=_pack(codes.reshape(*codes.shape[:-2], -1), grid.bits),
            scales=jnp.asarray(scales.astype(jnp.dtype(grid.scale_dtype))),
            packed_zero_points=None if grid.symmetric else _pack(zero_points, grid.bits),
            sharding_config=host,
            is_sharded=is_sharded,
        )
        if outputs is None and inputs is None:
            return matrix
        mode = "_".join(name for name, signs in (("input", inputs), ("output", outputs)) if signs is not None)
        return HybridMatrix(
            spec=HybridSpec(spec, None, BLOCK_SIZE, IncoherenceProcessingMode(mode)),
            sharding_config=host,
            is_sharded=is_sharded,
            quantized=matrix,
            adapter=None,
            incoherence_signs=jax.tree.map(jnp.asarray, IncoherenceSigns(inputs, outputs)),  # type: ignore[arg-type]
        )


def is_ours(matrix: WeightMatrix) -> bool:
    """Whether it is in a form that `to_lalamo` writes for a linear layer."""
    if isinstance(matrix, HybridMatrix):
        if matrix.spec != HybridSpec(matrix.spec.quantization_spec, None, BLOCK_SIZE) or not matrix.incoherence_signs:
            return False
        matrix = matrix.quantized
    return isinstance(matrix, IntMatrixForInference) and matrix.spec.layout == Layout.OUTPUT_INPUT


def from_lalamo(matrix: Any) -> Quantized | None:
    if not is_ours(matrix):
        return None
    signs = Signs(None, None)
    if stored := getattr(matrix, "incoherence_signs", None):
        signs, matrix = Signs(np.asarray(stored.output_signs), np.asarray(stored.input_signs)), matrix.quantized
    grid = Grid(matrix.spec.bits, matrix.spec.group_size, matrix.spec.is_symmetric, matrix.scales.dtype.name)
    scales: Any = np.asarray(matrix.scales).astype(np.float32)
    if matrix.packed_zero_points is None:
        zero_points: Any = np.full(scales.shape, grid.top // 2 + 1, np.uint8)
    else:
        zero_points = _unpack(matrix.packed_zero_points, grid.bits)[..., : scales.shape[-1]]
    codes = _unpack(matrix.packed_weights, grid.bits).reshape(*scales.shape, grid.group_size)
    return Quantized(Rounded(codes, scales, zero_points), signs, grid)


def _pack(values: np.ndarray, bits: int) -> Array:
    values = values.astype(np.uint8)
    if bits == 4:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
        values = values[..., 0::2] | (values[..., 1::2] << 4)
    return jnp.asarray(values)


def _unpack(packed: Array, bits: int) -> Any:
    values = np.asarray(packed)
    if bits == 4:
        values = np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], -1)
    return values
