"""Sketches on disk, as a lalamo `PreconditionerDict` keyed by each matrix's path from the `LanguageModel`."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from lalamo.modules import Decoder
from lalamo.preconditioner import Preconditioner, PreconditionerDict
from safetensors.numpy import load_file

from launcher.lane import LaneError

from ..inputs.completeness import MAKE_AGAIN
from ..model.layers import LayerPath, Matrices, embedding_layers, layer_name, linear_layers
from ..outputs.files import save_arrays
from ..runtime.compiled import placeholder_array
from .fisher import Factors
from .symmetric import Triangle

# The factors of each matrix, on the host.
type Sketch = dict[LayerPath, Factors[Triangle]]

# Where a `yaqa.calibrate` output keeps its sketch.
SKETCH_FOLDER = "sketch"

# The embedding table of a model whose head is tied to it.
TIED_TABLE = (".embedding", ".embedding")


def save_sketch(sketch: Sketch, folder: Path) -> None:
    for path, factors in sketch.items():
        if not all(np.isfinite(factor).all() for factor in jax.tree.leaves(factors)):
            raise LaneError(f"the gradients of {layer_name(path)} are not finite. Check the model's weights.")
    shutil.rmtree(folder, ignore_errors=True)
    # numpy arrays are stored with no device attached, so the sketch opens on any machine.
    stored = {(".decoder", *path): Preconditioner(*_swap_tied(path, factors)) for path, factors in sketch.items()}
    PreconditionerDict(stored).save(folder)


def load_sketch(folder: Path) -> Sketch:
    if not folder.is_dir():
        raise LaneError(f"{folder.parent} holds no sketch. Give the output of a yaqa.calibrate step.", key="sketch")
    try:
        stored = PreconditionerDict.restore(folder)
    except MemoryError:
        raise
    except Exception as error:  # orbax raises a different type for each file that can be missing or damaged.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise LaneError(
            f"the sketch in {folder} is incomplete or damaged ({reason}). {MAKE_AGAIN}", key="sketch"
        ) from None
    return {
        path[1:]: _swap_tied(path[1:], jax.tree.map(np.asarray, Factors(each.input_block_tril, each.output_block_tril)))
        for path, each in stored.items()
    }


def load_sketch_of(matrices: Matrices, output: Path | None) -> Sketch:
    """The sketch in a `yaqa.calibrate` output, checked against these matrices. With no output it is empty."""
    if output is None:
        return {}
    sketch = load_sketch(output / SKETCH_FOLDER)

    def fits(path: LayerPath) -> bool:
        if path not in sketch or path not in matrices:
            # An embedding table that is not tied to the head has no factors.
            return path not in sketch and path[0] == ".embedding"
        *experts, rows, columns = matrices[path].shape
        sides = zip(sketch[path], (columns, rows), strict=True)
        return all(side is None or side.shape == (*experts, size * (size + 1) // 2) for side, size in sides)

    if not all(map(fits, {*sketch, *matrices})):
        raise LaneError(f"{output} is the sketch of another model. Calibrate this one.", key="sketch")
    return sketch


def add_sketch(total: Sketch, sketch: Sketch, share: float) -> None:
    """Adds `share` times `sketch` to `total`. It empties `sketch` as it goes, to save memory."""
    for path in list(sketch):
        scaled = jax.tree.map(lambda factor: share * factor, sketch.pop(path))
        total[path] = jax.tree.map(np.add, total[path], scaled) if path in total else scaled


def save_part(sketch: Sketch, file: Path) -> None:
    """Saves a finished group of layers for a later attempt. It avoids orbax, which needs all nodes to take part."""
    sides = ((path, side, factor) for path, factors in sketch.items() for side, factor in factors._asdict().items())
    save_arrays(file, {" ".join((*path, side)): factor for path, side, factor in sides if factor is not None})


def load_part(file: Path) -> Sketch:
    sides: dict[LayerPath, dict[str, np.ndarray]] = {}
    for name, factor in load_file(file).items():
        *layer, side = name.split()
        sides.setdefault(tuple(layer), {})[side] = factor
    return {layer: Factors(**factors) for layer, factors in sides.items()}


def _swap_tied(path: LayerPath, factors: Factors[Any]) -> Factors[Any]:
    """Converts a tied table's factors to or from lalamo's order.

    lalamo calls the table's channels its outputs. In this package a matrix's inputs are always its stored columns.
    """
    return Factors(*factors[::-1]) if path == TIED_TABLE else factors


def placeholder_sketch(decoder: Decoder, widest_output: float) -> Sketch:
    """A sketch of the right shapes that takes no memory, for rehearsals."""

    def triangle(experts: list[int], size: int) -> np.ndarray:
        return placeholder_array((*experts, size * (size + 1) // 2), np.float32)

    sketch = {[*embedding_layers(decoder)][-1]: Factors(triangle([], decoder.embedding.model_dim))}
    for path, matrix in linear_layers(decoder).items():
        *experts, rows, columns = matrix.shape
        sketch[path] = Factors(triangle(experts, columns), triangle(experts, rows) if rows <= widest_output else None)
    return sketch
