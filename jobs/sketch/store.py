"""Sketches on disk, as a lalamo `PreconditionerDict` keyed by each matrix's path from the `LanguageModel`.

They are written and read one matrix at a time, so a sketch is never whole in host memory.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self, cast

import jax
import numpy as np
from lalamo.modules import Decoder
from safetensors.numpy import load_file

from launcher.lane import LaneError, phase

from ..inputs.completeness import MAKE_AGAIN
from ..model.layers import LayerPath, Matrices, embedding_layers, linear_layers
from ..runtime.compiled import placeholder_array
from . import orbax_folder
from .blocks import OutputLimits
from .fisher import Factors
from .symmetric import Triangle, side_length

FORMAT = 2

# The factors of each matrix. Looking one up may read it from disk, so do that when it is needed, and do not keep it.
type Sketch = Mapping[LayerPath, Factors[Triangle]]

# Where a `yaqa.calibrate` output keeps its sketch.
SKETCH_FOLDER = "sketch"

# The embedding table of a model whose head is tied to it.
TIED_TABLE = (".embedding", ".embedding")

_WRITING_THREADS = 4
# lalamo's names for the two factors.
_FIELDS = ("input_block_tril", "output_block_tril")


def _keys(index: int, path: LayerPath) -> list[orbax_folder.Key]:
    """Where the checkpoint keeps the input factor and the output factor of its matrix number `index`.

    lalamo calls a tied table's channels its outputs. In this package a matrix's inputs are always its stored columns.
    """
    return [(index, field) for field in (_FIELDS[::-1] if path == TIED_TABLE else _FIELDS)]


class SketchWriter:
    """Writes the matrices of `outline`, a placeholder for the sketch, in any order and over several attempts."""

    def __init__(self, folder: Path, outline: Sketch) -> None:
        self._folder, self._outline = folder, outline
        self._keys = {path: _keys(index, path) for index, path in enumerate(outline)}

    def _stored_keys(self, path: LayerPath) -> list[orbax_folder.Key]:
        return [key for key, side in zip(self._keys[path], self._outline[path], strict=True) if side is not None]

    def has(self, path: LayerPath) -> bool:
        return all(orbax_folder.has_array(self._folder, key) for key in self._stored_keys(path))

    @phase("disk")
    def write(self, part: Sketch) -> None:
        keys = [key for path in part for key in self._stored_keys(path)]
        triangles = [np.asarray(side) for factors in part.values() for side in jax.tree.leaves(factors)]
        with ThreadPoolExecutor(_WRITING_THREADS) as pool:
            list(pool.map(partial(orbax_folder.write_array, self._folder), keys, triangles))

    def finish(self) -> None:
        """Makes the folder a sketch that can be opened, once every matrix is written."""
        assert all(map(self.has, self._outline))
        metadata = {"paths": [(".decoder", *path) for path in self._outline], "format": FORMAT}
        orbax_folder.write_index(self._folder, [key for keys in self._keys.values() for key in sorted(keys)], metadata)


class StoredSketch(Mapping[LayerPath, Factors[Triangle]]):
    """A sketch that stays on disk. `outline` is a placeholder for it, which tells its shapes without any reading."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reads_outputs = folder, True
        try:
            self._reader = orbax_folder.Reader(folder)
            if (version := self._reader.custom_metadata.get("format", 1)) > FORMAT:
                raise LaneError(f"{folder} has format {version}, from a newer release. Upgrade launch.", key="sketch")
            paths = [tuple(path[1:]) for path in self._reader.custom_metadata["paths"]]
            self._keys = {path: _keys(index, path) for index, path in enumerate(paths)}
            self.outline: Sketch = {
                path: Factors._make(map(self._reader.outline, keys)) for path, keys in self._keys.items()
            }
        except orbax_folder.DAMAGE as error:
            raise self._damaged(error) from None

    def inputs_only(self) -> Self:
        """The same sketch without its output factors."""
        narrowed = copy.copy(self)
        narrowed._reads_outputs, narrowed.outline = False, inputs_only(self.outline)
        return narrowed

    def _damaged(self, error: Exception) -> LaneError:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        message = f"the sketch in {self._folder} is incomplete or damaged ({reason}). {MAKE_AGAIN}"
        return LaneError(message, key="sketch")

    def __getitem__(self, path: LayerPath) -> Factors[Triangle]:
        keys = self._keys[path][: 2 if self._reads_outputs else 1]
        try:
            return cast(Factors[Triangle], Factors(*map(self._reader.read, keys)))
        except orbax_folder.DAMAGE as error:
            raise self._damaged(error) from None

    def __contains__(self, path: object) -> bool:
        return path in self._keys

    def __iter__(self) -> Iterator[LayerPath]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def outline_of(sketch: Sketch) -> Sketch:
    """A sketch with the same shapes, which costs nothing to look into."""
    return sketch.outline if isinstance(sketch, StoredSketch) else sketch


def inputs_only(sketch: Sketch) -> Sketch:
    """The sketch without its output factors, as LDLQ uses it."""
    if isinstance(sketch, StoredSketch):
        return sketch.inputs_only()
    return {path: Factors(factors.input) for path, factors in sketch.items()}


def load_sketch(folder: Path) -> StoredSketch:
    if not folder.is_dir():
        raise LaneError(
            f"{folder.parent} holds no sketch. Give the output of a yaqa.calibrate step, or of a yaqa.quantize step "
            "with `keep_sketch: true`.",
            key="sketch",
        )
    return StoredSketch(folder)


def load_sketch_of(matrices: Matrices, output: Path | None) -> Sketch:
    """The sketch in a `yaqa.calibrate` output, checked against these matrices. With no output it is empty."""
    if output is None:
        return {}
    sketch = load_sketch(output / SKETCH_FOLDER)

    def fits(path: LayerPath) -> bool:
        if path not in sketch or path not in matrices:
            # An embedding table that is not tied to the head has no factors.
            return path not in sketch and path[0] == ".embedding"
        (*experts, rows, columns), (inputs, outputs) = matrices[path].shape, sketch.outline[path]
        if outputs is not None:
            shape = OutputLimits(block=side_length(outputs)).factor_shape(rows)
            if shape is None or outputs.shape != _triangle_shape(*experts, *shape):
                return False
        return inputs is None or inputs.shape == _triangle_shape(*experts, columns)

    if not all(map(fits, {*sketch, *matrices})):
        raise LaneError(f"{output} is the sketch of another model. Calibrate this one.", key="sketch")
    return sketch


def weighted_sum(parts: Iterable[tuple[float, Factors[Triangle]]]) -> Factors[Triangle]:
    """Adds up one matrix's factors from several sketches, each times its share, in float32."""
    total = None
    for share, factors in parts:
        scaled = jax.tree.map(lambda side, share=share: np.float32(share) * side, factors)
        total = scaled if total is None else jax.tree.map(np.add, total, scaled)
    return Factors._make(jax.tree.map(lambda side, like: side.astype(like.dtype), total, factors))


def load_released_part(file: Path) -> Sketch:
    """Reads a finished group of layers that an interrupted calibration of format 1 left."""
    sides: dict[LayerPath, dict[str, np.ndarray]] = {}
    for name, factor in load_file(file).items():
        *layer, side = name.split()
        sides.setdefault(tuple(layer), {})[side] = factor
    return {layer: Factors(**factors) for layer, factors in sides.items()}


def layer_paths(decoder: Decoder) -> list[list[LayerPath]]:
    """For each layer, the matrices that are sketched with it. The output head goes with the last."""
    layers: list[list[LayerPath]] = [[] for _ in decoder.transformer.layers]
    for path in linear_layers(decoder):
        layers[int(path[2].strip("[]"))].append(path)
    layers[-1].append([*embedding_layers(decoder)][-1])
    return layers


def _triangle_shape(*shape: int) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] * (shape[-1] + 1) // 2)


def placeholder_sketch(decoder: Decoder, limits: OutputLimits, precision: str = "float32") -> Sketch:
    """A sketch of the right shapes that takes no memory."""

    def triangle(*shape: int) -> Triangle:
        return placeholder_array(_triangle_shape(*shape), np.dtype(precision))

    sketch = {[*embedding_layers(decoder)][-1]: Factors(triangle(decoder.embedding.model_dim))}
    for path, matrix in linear_layers(decoder).items():
        *experts, rows, columns = matrix.shape
        shape = limits.factor_shape(rows)
        sketch[path] = Factors(triangle(*experts, columns), triangle(*experts, *shape) if shape else None)
    return sketch
