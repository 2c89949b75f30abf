"""Models, sketches and data as shapes alone, for rehearsals. No weights are read or downloaded."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from lalamo.model import BaseModelConfig
from lalamo.modules import Decoder
from safetensors import safe_open

from ..inputs.formats import Format
from ..inputs.models import ModelSource, is_lalamo_folder, model_folder, read_config
from . import huggingface
from .forward import LayerPath
from .grid import Rounded
from .mesh import on_host
from .model import abstract_decoder, embedding_layers, linear_layers
from .packing import Quantized, grid_of, rotation_signs
from .sequences import Sequences
from .sketch import Factors
from .sketch_store import Sketch
from .steps import hollow
from .teacher import Targets


class HollowModel(NamedTuple):
    decoder: Decoder

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.decoder))

    @property
    def stored_bytes(self) -> int:
        return 2 * self.parameters


def hollow_model(source: ModelSource) -> Any:
    folder = model_folder(source) if isinstance(source, Path) else huggingface.download_config(source)
    if is_lalamo_folder(folder):
        config = BaseModelConfig.from_json(read_config(folder)).decoder_config  # type: ignore[attr-defined]
    else:
        config = huggingface.decoder_config(folder, None if isinstance(source, Path) else source.partition("@")[0])
    with on_host() as host:
        return HollowModel(jax.tree.map(lambda leaf: hollow(leaf.shape, leaf.dtype), abstract_decoder(config, host)))


def size_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def hollow_sketch(decoder: Decoder, widest_output: float) -> Sketch:
    def triangle(experts: list[int], size: int) -> np.ndarray:
        return hollow((*experts, size * (size + 1) // 2), np.float32)

    sketch = {[*embedding_layers(decoder)][-1]: Factors(triangle([], decoder.embedding.model_dim))}
    for path, matrix in linear_layers(decoder).items():
        *experts, rows, columns = matrix.shape
        sketch[path] = Factors(triangle(experts, columns), triangle(experts, rows) if rows <= widest_output else None)
    return sketch


def stored_formats(folder: Path, matrices: Mapping[LayerPath, Any]) -> dict[LayerPath, Format]:
    """Of a saved model's integer matrices, from the header of its file."""
    if not is_lalamo_folder(folder):
        return {}
    with safe_open(folder / "model.safetensors", "numpy") as file:
        specs = file.metadata() or {}
    found = {}
    for path in matrices:
        outer = json.loads(specs.get(".".join(["decoder", *(part.strip(".[]") for part in path), "spec"]), "{}"))
        if (spec := outer.get("quantization_spec", outer)).get("type") == "IntSpec":
            found[path] = Format(spec["bits"], spec["group_size"], spec["is_symmetric"], spec is not outer)
    return found


def hollow_quantized(shape: tuple[int, ...], stored: Format) -> Quantized:
    groups = *shape[:-1], shape[-1] // stored.group_size
    codes = hollow((*groups, stored.group_size), np.uint8)
    return Quantized(
        Rounded(codes, hollow(groups, np.float32), hollow(groups, np.uint8)),
        rotation_signs(*shape[-2:], hadamard=stored.hadamard),
        grid_of(stored),
    )


def hollow_sequences(rows: int, tokens: int) -> Sequences:
    """Prompts of two tokens, which the model answers with token 1."""
    return Sequences(hollow((rows, tokens), np.int32), *(np.full(rows, value, np.int32) for value in (2, 2, 0)))


class HollowDataset(NamedTuple):
    tokens: int
    top_k: int

    def sequences(self, rows: Any) -> Sequences:
        return hollow_sequences(len(rows), self.tokens)

    def targets(self, rows: Any) -> Targets:
        shape = len(rows), self.tokens, self.top_k
        return Targets(hollow(shape, np.int32), hollow(shape, np.float32), hollow(shape[:2], np.float32))
