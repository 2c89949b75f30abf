"""Sketches on disk, as a lalamo `PreconditionerDict` keyed by each matrix's path from the `LanguageModel`."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lalamo.preconditioner import Preconditioner, PreconditionerDict

from launcher.lane import LaneError

from .model import LayerPath, layer_name
from .sketch import Factors

SKETCH_FOLDER = "sketch"

# Each factor as its lower triangle, row by row.
type PackedSketch = dict[LayerPath, Factors]


def pack(matrix: Any) -> np.ndarray:
    return np.asarray(matrix)[np.tri(len(matrix), dtype=bool)]


def side_length(triangle: Any) -> int:
    return math.isqrt(2 * len(triangle))


def unpack(triangle: Any) -> np.ndarray:
    lower = np.tri(side_length(triangle), dtype=bool)
    matrix = np.empty(lower.shape, triangle.dtype)
    matrix[lower] = matrix.T[lower] = triangle
    return matrix


def save_sketch(sketch: Mapping[LayerPath, Any], output: Path) -> None:
    for path, factors in sketch.items():
        if not all(np.isfinite(factor).all() for factor in factors):
            raise LaneError(f"the gradients of {layer_name(path)} are not finite. Check the model's weights.")
    shutil.rmtree(output / SKETCH_FOLDER, ignore_errors=True)
    # numpy arrays are stored with no device attached, so the sketch opens on any machine.
    stored = PreconditionerDict({(".decoder", *path): Preconditioner(*factors) for path, factors in sketch.items()})
    stored.save(output / SKETCH_FOLDER)


def load_sketch(output: Path) -> PackedSketch:
    if not (output / SKETCH_FOLDER).is_dir():
        raise LaneError(f"{output} holds no sketch. Give the output of a yaqa.calibrate step.", key="sketch")
    return {
        path[1:]: Factors(np.asarray(stored.input_block_tril), np.asarray(stored.output_block_tril))
        for path, stored in PreconditionerDict.restore(output / SKETCH_FOLDER).items()
    }
