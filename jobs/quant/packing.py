"""Converting between our codes and scales and lalamo's quantized matrices. It is exact."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8
from lalamo.compressed.hybrid import HybridMatrix, HybridSpec, IncoherenceProcessingMode, IncoherenceSigns
from lalamo.compressed.int import IntMatrixForInference, IntSpec
from lalamo.compressed.mlx import MLXMatrixForInference, MLXSpec
from lalamo.weight_matrix import Layout
from safetensors import safe_open

from ..formats import ROTATION_BLOCK, NumberFormat
from ..inputs.models import is_lalamo_folder
from ..joined import MatrixFormat
from ..model.layers import AnyMatrix, LayerPath, Matrices, layer_name, layout_of
from ..outputs.grids import Grids, read_grids, true_format
from ..runtime.compiled import compiled
from ..runtime.mesh import on_host
from .grid import Rounded
from .rotation import Signs

# The seed that lalamo itself uses. Matrices of one size then share their signs, so an engine can fuse the rotations.
_SIGNS_SEED = 42


class Quantized(NamedTuple):
    """Everything needed to store a matrix. `rounded` holds the weights after the rotation by `signs`."""

    rounded: Rounded
    signs: Signs
    format: NumberFormat


class Packed(NamedTuple):
    """A `Rounded` as lalamo holds it, with two 4-bit values in a byte. The field names are keys in stored files."""

    packed_codes: UInt8[Array | np.ndarray, "*experts rows bytes"]
    scales: Float[Array | np.ndarray, "*experts rows groups"]
    # For a grid with float offsets, those offsets, in the dtype of the scales.
    packed_zero_points: Shaped[Array | np.ndarray, "*experts rows group_bytes"]


def pack(rounded: Rounded, format: NumberFormat) -> Packed:
    """Works on the host's arrays, and inside a compiled function."""
    codes, scales, zero_points = rounded
    dtype, bits = jnp.dtype(format.scale_dtype), format.stored_bits
    offsets = (-scales * zero_points).astype(dtype) if format.float_offset else pack_codes(zero_points, bits)
    return Packed(pack_codes(codes.reshape(*codes.shape[:-2], -1), bits), scales.astype(dtype), offsets)


pack_on_device = compiled(static_argnames="format")(pack)


def unpack(packed: Packed, format: NumberFormat) -> Rounded:
    """Undoes `pack`, on the host or inside a compiled function."""
    codes, offsets, scales = packed.packed_codes, packed.packed_zero_points, packed.scales.astype(np.float32)
    if format.float_offset:
        zero_points = -offsets.astype(np.float32) / scales
    else:
        zero_points = unpack_codes(offsets, format.stored_bits)[..., : scales.shape[-1]]
    return Rounded._make((unpack_codes(codes, format.stored_bits).reshape(*scales.shape, -1), scales, zero_points))


@cache
def rotation_signs(rows: int, columns: int, *, hadamard: bool, is_embedding: bool = False) -> Signs:
    """The signs for a new matrix. An embedding is rotated only along its channels, since tokens cannot be mixed."""
    if not hadamard:
        return Signs(None, None)
    with on_host() as host:
        mode = IncoherenceProcessingMode.INPUT_OUTPUT
        signs = IncoherenceSigns.random_init(columns, rows, mode, jax.random.key(_SIGNS_SEED), host)
    return Signs(None if is_embedding else np.asarray(signs.output_signs), np.asarray(signs.input_signs))


def to_lalamo(quantized: Quantized, *, is_sharded: bool, layout: Layout = Layout.OUTPUT_INPUT) -> AnyMatrix:
    packed = pack(Rounded._make(map(np.asarray, quantized.rounded)), quantized.format)
    return packed_to_lalamo(packed, quantized.signs, quantized.format, is_sharded=is_sharded, layout=layout)


def packed_to_lalamo(
    packed: Packed, signs: Signs, format: NumberFormat, *, is_sharded: bool, layout: Layout = Layout.OUTPUT_INPUT
) -> AnyMatrix:
    """Builds lalamo's matrix on the host. Its `compress` would fit new scales, and so change the weights."""
    bits: Literal[4, 8] = 4 if format.stored_bits == 4 else 8
    outputs, inputs = signs if layout == Layout.OUTPUT_INPUT else signs[::-1]
    with on_host() as host:
        codes, scales, offsets = map(jnp.asarray, packed)
        spec: Any = IntSpec(bits, format.group_size, format.symmetric, layout)
        stored_offsets = {"packed_zero_points": None if format.symmetric else offsets}
        if format.float_offset:
            spec, stored_offsets = MLXSpec(bits, format.group_size, layout), {"biases": offsets}
        matrix: AnyMatrix = spec.from_packed_parameters(
            packed_weights=codes, scales=scales, **stored_offsets, sharding_config=host, is_sharded=is_sharded
        )
        if outputs is None and inputs is None:
            return matrix
        mode = "_".join(name for name, signs in (("input", inputs), ("output", outputs)) if signs is not None)
        return HybridMatrix(
            spec=HybridSpec(spec, None, ROTATION_BLOCK, IncoherenceProcessingMode(mode)),
            sharding_config=host,
            is_sharded=is_sharded,
            quantized=matrix,
            adapter=None,
            incoherence_signs=jax.tree.map(jnp.asarray, IncoherenceSigns(inputs, outputs)),  # type: ignore[arg-type]
        )


def has_integer_codes(matrix: AnyMatrix) -> bool:
    """Whether the matrix is in a form that `to_lalamo` writes, for a linear layer or an embedding table."""
    if getattr(matrix, "adapter", None) is not None:
        return False
    inner = _integer_part(matrix)
    return isinstance(inner, IntMatrixForInference) or (
        isinstance(inner, MLXMatrixForInference) and inner.spec.bits > 1
    )


def is_integer_matrix(matrix: AnyMatrix) -> bool:
    """Whether the matrix is in a form that `to_lalamo` writes for a linear layer, and so can be trained."""
    if isinstance(matrix, HybridMatrix):
        rotated_only = HybridSpec(matrix.spec.quantization_spec, None, ROTATION_BLOCK)
        if matrix.spec != rotated_only or not matrix.incoherence_signs:
            return False
    return has_integer_codes(matrix) and layout_of(matrix) == Layout.OUTPUT_INPUT


def format_of(matrix: AnyMatrix) -> NumberFormat:
    """The format as it is stored, of a matrix for which `has_integer_codes` holds. Its grid may be narrower."""
    inner = _integer_part(matrix)
    spec, is_rotated, has_offsets = inner.spec, inner is not matrix, isinstance(inner, MLXMatrixForInference)
    is_symmetric = not has_offsets and spec.is_symmetric
    return NumberFormat(spec.bits, spec.group_size, is_symmetric, is_rotated, inner.scales.dtype.name, has_offsets)


def integer_formats(matrices: Matrices, grids: Grids) -> dict[LayerPath, MatrixFormat]:
    """The true formats of those matrices that can be trained. `grids` are those of their model's folder."""
    return {
        path: true_format(layer_name(path), format_of(matrix), matrix.shape[-2], grids)
        for path, matrix in matrices.items()
        if is_integer_matrix(matrix)
    }


def stored_signs(matrix: AnyMatrix) -> Signs | None:
    """The signs that a rotated matrix carries, and None for any other matrix."""
    signs = getattr(matrix, "incoherence_signs", None)
    return Signs(np.asarray(signs.output_signs), np.asarray(signs.input_signs)) if signs else None


def stored_arrays(matrix: AnyMatrix) -> Packed:
    """The arrays of a matrix for which `has_integer_codes` holds. Those that are on disk are not read."""
    inner, format = _integer_part(matrix), format_of(matrix)
    if not format.symmetric:
        offsets = inner.biases if format.float_offset else inner.packed_zero_points
        return Packed(inner.packed_weights, inner.scales, offsets)
    # A symmetric grid stores no zero points. Each is the middle code, so one packed row stands for them all.
    *rows, groups = inner.scales.shape
    row = pack_codes(np.full(groups, format.middle_code), format.stored_bits)
    return Packed(inner.packed_weights, inner.scales, np.broadcast_to(row, (*rows, len(row))))


def from_lalamo(matrix: AnyMatrix) -> Quantized:
    """Unpacks a matrix for which `is_integer_matrix` holds."""
    packed, format = Packed._make(map(np.asarray, stored_arrays(matrix))), format_of(matrix)
    return Quantized(unpack(packed, format), stored_signs(matrix) or Signs(None, None), format)


def _integer_part(matrix: AnyMatrix) -> Any:
    return getattr(matrix, "quantized", matrix)


def pack_codes(values: Any, bits: int) -> Any:
    values = values.astype(np.uint8)
    if bits != 4:
        return values
    if values.shape[-1] % 2:
        values = values.__array_namespace__().pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 1)])
    return values[..., 0::2] | (values[..., 1::2] << 4)


def unpack_codes(packed: Any, bits: int) -> Any:
    if bits != 4:
        return packed
    return packed.__array_namespace__().stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def stored_formats(folder: Path, matrices: Matrices) -> dict[LayerPath, MatrixFormat]:
    """The formats of a saved model's integer matrices, read from the header of its file without loading it."""
    if not is_lalamo_folder(folder):
        return {}
    with safe_open(folder / "model.safetensors", "numpy") as file:
        specs = file.metadata() or {}
    formats, grids = {}, read_grids(folder)
    for path in matrices:
        outer = json.loads(specs.get(".".join(["decoder", *(part.strip(".[]") for part in path), "spec"]), "{}"))
        if (spec := outer.get("quantization_spec", outer)).get("type") in ("IntSpec", "MLXSpec"):
            fields = spec["bits"], spec["group_size"], spec.get("is_symmetric", False), spec is not outer
            stored = NumberFormat(*fields, float_offset=spec["type"] == "MLXSpec")
            formats[path] = grids.get(layer_name(path), stored)
    return formats
