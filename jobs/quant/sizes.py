"""How large a quantized model is: on disk, and as it would be with codes no wider than its grids need."""

import math

from ..formats import UNQUANTIZED, NumberFormat
from ..joined import MatrixFormat, is_unquantized
from ..model.layers import AnyMatrix, Matrices
from ..runtime.compiled import size_bytes
from .batching import Formats

_AS_IT_IS = NumberFormat(UNQUANTIZED)


def stored_bytes(matrix: AnyMatrix, format: MatrixFormat) -> int:
    return size_bytes(matrix) if is_unquantized(format) else format.stored_bytes(matrix.shape, 0)


def total_bits(matrix: AnyMatrix, format: MatrixFormat) -> float:
    return 8 * size_bytes(matrix) if is_unquantized(format) else format.total_bits(matrix.shape, 0)


def decoder_matrices(matrices: Matrices) -> Matrices:
    """Those that count towards the bits per weight: all but the embedding table and the head."""
    return {path: matrix for path, matrix in matrices.items() if path[0] != ".embedding"}


def weight_count(matrices: Matrices) -> int:
    return sum(math.prod(matrix.shape) for matrix in matrices.values())


def size_metrics(size_mib: float, matrices: Matrices, formats: Formats) -> dict[str, float]:
    """The sizes of a model whose files take `size_mib`. A matrix that is not in `formats` counts as it is."""
    shapes = [(format, matrices[path].shape) for path, format in formats.items()]
    unused = sum(format.stored_bytes(shape, 0) - format.true_bytes(shape) for format, shape in shapes)
    counted = decoder_matrices(matrices)
    bits = sum(total_bits(matrix, formats.get(path, _AS_IT_IS)) for path, matrix in counted.items())
    return {
        "size_mib": size_mib,
        "true_size_mib": size_mib - unused / 2**20,
        "bits_per_weight": bits / weight_count(counted),
    }
