"""Converting between our codes and scales and lalamo's quantized matrices. It is exact."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from lalamo.compressed.hybrid import HybridMatrix, HybridSpec, IncoherenceProcessingMode, IncoherenceSigns
from lalamo.compressed.int import IntMatrixForInference, IntSpec
from lalamo.weight_matrix import Layout
from safetensors import safe_open

from ..formats import ROTATION_BLOCK, NumberFormat
from ..inputs.models import is_lalamo_folder
from ..model.layers import AnyMatrix, LayerPath, Matrices
from ..runtime.compiled import compiled, placeholder_array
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
    packed_zero_points: UInt8[Array | np.ndarray, "*experts rows group_bytes"]


def pack(rounded: Rounded, format: NumberFormat) -> Packed:
    """Works on the host's arrays, and inside a compiled function."""
    codes, scales, zero_points = rounded
    codes = _pack(codes.reshape(*codes.shape[:-2], -1), format.bits)
    return Packed(codes, scales.astype(jnp.dtype(format.scale_dtype)), _pack(zero_points, format.bits))


pack_on_device = compiled(static_argnames="format")(pack)


def unpack(packed: Packed, bits: int) -> Rounded:
    """Undoes `pack`, on the host or inside a compiled function."""
    codes, scales, zero_points = packed
    zero_points = _unpack(zero_points, bits)[..., : scales.shape[-1]]
    return Rounded._make((_unpack(codes, bits).reshape(*scales.shape, -1), scales.astype(np.float32), zero_points))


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
    spec = IntSpec(4 if format.bits == 4 else 8, format.group_size, format.symmetric, layout)
    outputs, inputs = signs if layout == Layout.OUTPUT_INPUT else signs[::-1]
    with on_host() as host:
        matrix = spec.from_packed_parameters(
            packed_weights=jnp.asarray(packed.packed_codes),
            scales=jnp.asarray(packed.scales),
            packed_zero_points=None if format.symmetric else jnp.asarray(packed.packed_zero_points),
            sharding_config=host,
            is_sharded=is_sharded,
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


def is_integer_matrix(matrix: AnyMatrix) -> bool:
    """Whether the matrix is in a form that `to_lalamo` writes for a linear layer, and so can be trained."""
    if isinstance(matrix, HybridMatrix):
        rotated_only = HybridSpec(matrix.spec.quantization_spec, None, ROTATION_BLOCK)
        if matrix.spec != rotated_only or not matrix.incoherence_signs:
            return False
        matrix = matrix.quantized
    return isinstance(matrix, IntMatrixForInference) and matrix.spec.layout == Layout.OUTPUT_INPUT


def format_of(matrix: AnyMatrix) -> NumberFormat:
    """The format of a matrix for which `is_integer_matrix` holds."""
    inner = _integer_part(matrix)
    spec, is_rotated = inner.spec, inner is not matrix
    return NumberFormat(spec.bits, spec.group_size, spec.is_symmetric, is_rotated, inner.scales.dtype.name)


def stored_signs(matrix: AnyMatrix) -> Signs | None:
    """The signs that a rotated matrix carries, and None for any other matrix."""
    signs = getattr(matrix, "incoherence_signs", None)
    return Signs(np.asarray(signs.output_signs), np.asarray(signs.input_signs)) if signs else None


def from_lalamo(matrix: AnyMatrix) -> Quantized:
    """Unpacks a matrix for which `is_integer_matrix` holds."""
    inner, format = _integer_part(matrix), format_of(matrix)
    scales = np.asarray(inner.scales).astype(np.float32)
    if inner.packed_zero_points is None:
        zero_points = np.full(scales.shape, format.max_code // 2 + 1, np.uint8)
    else:
        zero_points = _unpack(np.asarray(inner.packed_zero_points), format.bits)[..., : scales.shape[-1]]
    codes = _unpack(np.asarray(inner.packed_weights), format.bits).reshape(*scales.shape, format.group_size)
    return Quantized(Rounded._make((codes, scales, zero_points)), stored_signs(matrix) or Signs(None, None), format)


def _integer_part(matrix: AnyMatrix) -> IntMatrixForInference:
    return cast(IntMatrixForInference, getattr(matrix, "quantized", matrix))


def _pack(values: Any, bits: int) -> Any:
    values = values.astype(np.uint8)
    if bits != 4:
        return values
    if values.shape[-1] % 2:
        values = values.__array_namespace__().pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 1)])
    return values[..., 0::2] | (values[..., 1::2] << 4)


def _unpack(packed: Any, bits: int) -> Any:
    if bits != 4:
        return packed
    return packed.__array_namespace__().stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def stored_formats(folder: Path, matrices: Matrices) -> dict[LayerPath, NumberFormat]:
    """The formats of a saved model's integer matrices, read from the header of its file without loading it."""
    if not is_lalamo_folder(folder):
        return {}
    with safe_open(folder / "model.safetensors", "numpy") as file:
        specs = file.metadata() or {}
    formats = {}
    for path in matrices:
        outer = json.loads(specs.get(".".join(["decoder", *(part.strip(".[]") for part in path), "spec"]), "{}"))
        if (spec := outer.get("quantization_spec", outer)).get("type") == "IntSpec":
            formats[path] = NumberFormat(spec["bits"], spec["group_size"], spec["is_symmetric"], spec is not outer)
    return formats


def placeholder_quantized(shape: tuple[int, ...], format: NumberFormat) -> Quantized:
    """A quantized matrix of this shape that takes no memory, for rehearsals."""
    groups = *shape[:-1], shape[-1] // format.group_size
    codes = placeholder_array((*groups, format.group_size), np.uint8)
    rounded = Rounded._make((codes, placeholder_array(groups, np.float32), placeholder_array(groups, np.uint8)))
    return Quantized(rounded, rotation_signs(*shape[-2:], hadamard=format.hadamard), format)
