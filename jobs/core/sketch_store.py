"""Sketches on disk, as a lalamo `PreconditionerDict` keyed by each matrix's path from the `LanguageModel`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from lalamo.preconditioner import Preconditioner, PreconditionerDict
from safetensors.numpy import load_file

from launcher.lane import LaneError

from .files import save_arrays
from .forward import LayerPath
from .model import layer_name
from .sketch import Factors

# Each factor as a triangle.
type Sketch = dict[LayerPath, Factors]

# To lalamo a table's channels are its outputs. Here a matrix's inputs are always its stored columns.
TIED_TABLE = (".embedding", ".embedding")


def save_sketch(sketch: Sketch, folder: Path) -> None:
    for path, factors in sketch.items():
        if not all(np.isfinite(factor).all() for factor in jax.tree.leaves(factors)):
            raise LaneError(f"the gradients of {layer_name(path)} are not finite. Check the model's weights.")
    shutil.rmtree(folder, ignore_errors=True)
    # numpy arrays are stored with no device attached, so the sketch opens on any machine.
    stored = {(".decoder", *path): Preconditioner(*_turned(path, factors)) for path, factors in sketch.items()}
    PreconditionerDict(stored).save(folder)


def load_sketch(folder: Path) -> Sketch:
    if not folder.is_dir():
        raise LaneError(f"{folder.parent} holds no sketch. Give the output of a yaqa.calibrate step.", key="sketch")
    return {
        path[1:]: _turned(path[1:], jax.tree.map(np.asarray, Factors(each.input_block_tril, each.output_block_tril)))
        for path, each in PreconditionerDict.restore(folder).items()
    }


def load_sketch_of(matrices: Mapping[LayerPath, Any], folder: Path) -> Sketch:
    sketch = load_sketch(folder)

    def fits(path: LayerPath) -> bool:
        if path not in sketch or path not in matrices:
            # A table that is not also the head has no sketch.
            return path not in sketch and path[0] == ".embedding"
        *experts, rows, columns = matrices[path].shape
        sides = zip(sketch[path], (columns, rows), strict=True)
        return all(side is None or side.shape == (*experts, size * (size + 1) // 2) for side, size in sides)

    if not all(map(fits, {*sketch, *matrices})):
        raise LaneError(f"{folder.parent} is the sketch of another model. Calibrate this one.", key="sketch")
    return sketch


def add_sketch(total: Sketch, sketch: Sketch, share: float) -> None:
    """Empties `sketch` into `total`."""
    for path in list(sketch):
        scaled = jax.tree.map(lambda factor: share * factor, sketch.pop(path))
        total[path] = jax.tree.map(np.add, total[path], scaled) if path in total else scaled


def save_part(sketch: Sketch, file: Path) -> None:
    """For a later attempt. orbax cannot write from one node of several."""
    sides = ((path, side, factor) for path, factors in sketch.items() for side, factor in factors._asdict().items())
    save_arrays(file, {" ".join((*path, side)): factor for path, side, factor in sides if factor is not None})


def load_part(file: Path) -> Sketch:
    sides: dict[LayerPath, dict[str, np.ndarray]] = {}
    for name, factor in load_file(file).items():
        *layer, side = name.split()
        sides.setdefault(tuple(layer), {})[side] = factor
    return {layer: Factors(**found) for layer, found in sides.items()}


def _turned(path: LayerPath, factors: Factors) -> Factors:
    return Factors(*factors[::-1]) if path == TIED_TABLE else factors
