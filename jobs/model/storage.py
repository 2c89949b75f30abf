"""lalamo's model folders, opened and saved a matrix at a time.

The tensors' names and layouts are lalamo's own: its loader and exporter are traced, once for each kind of matrix.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import numpy as np
from lalamo import LanguageModel
from lalamo.exportable import ExportResults
from lalamo.modules import Decoder
from lalamo.utils.parameter_path import ParameterPath

from launcher.lane import LaneError, phase

from ..inputs.checkpoints import SINGLE_FILE
from .layers import AnyMatrix, LayerPath, is_matrix
from .lazy import LazyArray, defer, in_memory
from .tensor_files import AnyArray, open_tensors, write_tensors

type PendingMatrices = Mapping[LayerPath, Callable[[], AnyMatrix]]

# A file's header comes first, and describes every matrix. So matrices that are made while saving have to wait until
# the last is made: up to this many bytes in memory, and the rest on disk.
WAITING_BYTES = 2**30

_DECODER = ParameterPath("decoder")


class _Template(NamedTuple):
    """An empty matrix of lalamo's, flattened so that it can be a static argument."""

    shapes: tuple[jax.ShapeDtypeStruct, ...]
    structure: Any


def read_small_arrays(decoder: Decoder) -> Decoder:
    """Reads the arrays outside the matrices, such as the norms' scales."""
    small, matrices = eqx.partition(decoder, lambda node: not is_matrix(node), is_leaf=is_matrix)
    return cast(Decoder, eqx.combine(in_memory(small), matrices, is_leaf=is_matrix))


def open_weights(empty: Decoder, folder: Path) -> Decoder:
    """Fills an empty decoder from a folder. The matrices stay on disk."""
    path = folder / SINGLE_FILE
    tensors, metadata = open_tensors(path)
    tensors_under, metadata_under = _by_prefix(tensors), _by_prefix(metadata)

    def filled(keys: tuple[Any, ...], node: Any) -> object:
        name = _DECODER / keys
        try:
            if not is_matrix(node):
                return defer(_load_array, tensors[name], template=node)
            shapes, structure = jax.tree.flatten(node)
            specs = tuple(sorted(metadata_under[name].items()))
            return defer(_load_matrix, tensors_under[name], template=_Template(tuple(shapes), structure), specs=specs)
        except (KeyError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise LaneError(
                f"{path} does not match its config.json at {name}: {problem}. Run the step that made it again."
            ) from None

    return read_small_arrays(jax.tree.map_with_path(filled, empty, is_leaf=is_matrix))


def _by_prefix[Value](named: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    """For each way to cut a dotted name in two, the values by the first part and then by the second."""
    groups: dict[str, dict[str, Value]] = defaultdict(dict)
    for name, value in named.items():
        parts = name.split(".")
        for cut in range(1, len(parts)):
            groups[".".join(parts[:cut])][".".join(parts[cut:])] = value
    return groups


@partial(jax.jit, static_argnames="template")
def _load_array(stored: jax.Array, *, template: jax.ShapeDtypeStruct) -> jax.Array:
    if stored.shape != template.shape:
        raise ValueError(f"its shape is {stored.shape}, and not {template.shape}")
    return stored if template.weak_type else stored.astype(template.dtype)


@partial(jax.jit, static_argnames=("template", "specs"))
def _load_matrix(stored: dict[str, jax.Array], *, template: _Template, specs: tuple[tuple[str, str], ...]) -> AnyMatrix:
    empty: AnyMatrix = jax.tree.unflatten(template.structure, template.shapes)
    return empty.load_exported(ExportResults(stored, {name: json.loads(text) for name, text in specs}))


@jax.tree_util.register_static
class _Metadata(tuple[tuple[str, str], ...]):
    """Passes through a traced function as it is."""


@jax.jit
def _export_matrix(matrix: AnyMatrix) -> tuple[dict[str, jax.Array], _Metadata]:
    arrays, metadata = matrix.export()
    return dict(arrays), _Metadata((name, json.dumps(value)) for name, value in sorted(metadata.items()))


def save_model(model: LanguageModel, folder: Path, pending: PendingMatrices) -> None:
    """Writes what lalamo's `save` would, for the model with the `pending` matrices in place of its own.

    Those are made one at a time, in the mapping's order.
    """
    nodes = jax.tree.leaves_with_path(model.decoder, is_leaf=is_matrix)
    names = {tuple(map(str, keys)): _DECODER / keys for keys, _ in nodes}
    tensors: dict[str, AnyArray] = {}
    metadata: dict[str, str] = {}

    def exported(path: LayerPath, matrix: AnyMatrix) -> dict[str, AnyArray]:
        arrays, specs = defer(_export_matrix, matrix)
        metadata.update({names[path] / name: text for name, text in specs})
        return {names[path] / name: array for name, array in arrays.items()}

    for path, (_, node) in zip(names, nodes, strict=True):
        if path not in pending:
            tensors |= exported(path, node) if is_matrix(node) else {names[path]: node}
    waiting, made_bytes = folder / "waiting", 0
    waiting.mkdir(parents=True, exist_ok=True)
    for path, make in pending.items():
        for name, array in exported(path, make()).items():
            made_bytes += array.nbytes
            tensors[name] = array if made_bytes <= WAITING_BYTES else _set_aside(array, waiting / name)
    write_tensors(folder / SINGLE_FILE, tensors, dict(sorted(metadata.items())))
    shutil.rmtree(waiting)
    with phase("disk"):
        (folder / "config.json").write_text(json.dumps(model.config.to_json(), indent=4))
        model.token_codec.tokenizer.save(str(folder / "tokenizer.json"))


@phase("disk")
def _set_aside(array: AnyArray, path: Path) -> LazyArray:
    """Moves an array to a file, which is removed when the result is read, so that it is not on disk twice for long."""
    shape, dtype = array.shape, array.dtype
    path.write_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def parts() -> Iterator[np.ndarray]:
        values = np.fromfile(path, np.uint8)
        path.unlink()
        yield values.view(dtype).reshape(shape)

    return LazyArray(shape, dtype, parts)
