"""A lalamo model taken apart into the tensors that transformers names. Each is read only when it is written."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from lalamo import LanguageModel
from lalamo.weight_matrix import FullPrecisionMatrix

from ..formats import NumberFormat
from ..inputs.tensors import EMBEDDINGS, HEAD
from ..joined import JoinedFormat, MatrixFormat, Part, parts_of
from ..model.layers import AnyMatrix, LayerPath, embedding_layers, linear_layers, stored_weights
from ..model.lazy import LazyArray
from ..outputs.base_model import BaseModel
from ..quant.grid import Rounded
from ..quant.packing import Packed, stored_arrays, unpack
from ..quant.parts import narrowed
from ..tokens.saved_template import load_template
from ..tokens.template import ChatTemplate
from .description import Description, describe

# A matrix is unpacked and converted this many weights at a time.
_BAND_WEIGHTS = 2**22
# A layer's matrices, with the name that transformers gives each one that is not joined from several.
_MATRICES = {
    "mixer.qkvg_projection": None,
    "mixer.out_projection": "self_attn.o_proj",
    "mlp.up_projection": None,
    "mlp.down_projection": "mlp.down_proj",
}


@dataclass(frozen=True)
class QuantizedTensor:
    shape: tuple[int, ...]
    format: NumberFormat
    # Gives consecutive bands of rows, as numpy arrays.
    bands: Callable[[], Iterator[Rounded]]


type Tensor = LazyArray | QuantizedTensor


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """All that a writer needs."""

    model: LanguageModel
    # The grids of the matrices to write as codes. Any other is written as its values.
    formats: Mapping[LayerPath, MatrixFormat]
    # The model's own folder, if it has one.
    folder: Path | None
    base: BaseModel
    # The longest sequence to declare, if the engine cannot follow the model to its own.
    longest: int | None
    warn: Callable[[str], None]

    @cached_property
    def description(self) -> Description:
        config: Any = self.model.decoder.config.to_json()
        return describe(config, self.base.model_type)

    @cached_property
    def template(self) -> ChatTemplate:
        codec = self.model.token_codec.config
        return load_template(codec.prompt_template, codec.bos_token, codec.eos_token)

    @property
    def stop_ids(self) -> list[int]:
        return list(self.model.config.generation_config.stop_token_ids)

    @property
    def sampling(self) -> dict[str, Any]:
        """The model's own settings for sampling, by their names in transformers."""
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        values = {name: getattr(self.model.config.generation_config, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype that the model came in, as far as its unquantized matrices still show it."""
        matrices = (embedding_layers(self.model.decoder) | linear_layers(self.model.decoder)).values()
        return np.dtype(next((each.dtype for each in matrices if isinstance(each, FullPrecisionMatrix)), "bfloat16"))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        decoder, model = self.model.decoder, self.description
        tables = zip((EMBEDDINGS, HEAD), embedding_layers(decoder).items(), strict=False)
        tensors = {name: self._rows(path, matrix, slice(0, model.vocabulary)) for name, (path, matrix) in tables}
        for index, layer in enumerate(decoder.transformer.layers):
            tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in self._of_layer(index, layer)}
        return tensors | {"model.norm.weight": _vector(decoder.transformer.output_norm.scales)}

    def _of_layer(self, index: int, layer: Any) -> Iterator[tuple[str, Tensor]]:
        norms = {
            "input_layernorm": layer.pre_mixer_norm,
            "self_attn.q_norm": layer.mixer.query_norm,
            "self_attn.k_norm": layer.mixer.key_norm,
            # Without a norm after the attention, transformers gives this name to the one before the MLP.
            "post_attention_layernorm": layer.post_mixer_norm or layer.pre_mlp_norm,
            "pre_feedforward_layernorm": layer.post_mixer_norm and layer.pre_mlp_norm,
            "post_feedforward_layernorm": layer.post_mlp_norm,
        }
        yield from ((f"{name}.weight", _vector(norm.scales)) for name, norm in norms.items() if norm)
        mixer = layer.mixer.config.to_json()
        for kind, own_name in _MATRICES.items():
            linear = attrgetter(kind)(layer)
            path = (".transformer", ".layers", f"[{index}]", *(f".{name}" for name in kind.split(".")), ".weights")
            outputs = linear.weights.shape[0]
            for part in [Part(own_name, 0, outputs)] if own_name else parts_of(kind, outputs, mixer):
                prefix, rows = part.module, slice(part.start, part.stop)
                yield f"{prefix}.weight", self._rows(path, linear.weights, rows)
                if linear.biases is not None:
                    yield f"{prefix}.bias", _vector(np.asarray(linear.biases)[rows])

    def _rows(self, path: LayerPath, matrix: AnyMatrix, rows: slice) -> Tensor:
        shape, format = (rows.stop - rows.start, matrix.shape[-1]), self.formats.get(path)
        height = max(1, _BAND_WEIGHTS // shape[1])
        bands = [slice(first, min(first + height, rows.stop)) for first in range(rows.start, rows.stop, height)]
        if format is None:
            dtype = matrix.dtype if isinstance(matrix, FullPrecisionMatrix) else np.float32
            return LazyArray(shape, np.dtype(dtype), lambda: map(stored_weights(matrix).__getitem__, bands))

        grid = format.grid_at(rows.start) if isinstance(format, JoinedFormat) else format

        def unpacked() -> Iterator[Rounded]:
            arrays = list(map(np.asarray, stored_arrays(matrix)))
            for band in bands:
                packed = Packed._make(array[band] for array in arrays)
                yield unpack(packed if grid is format else narrowed(packed, format.as_stored, grid), grid)

        return QuantizedTensor(shape, grid, unpacked)


def _vector(array: Any) -> LazyArray:
    values = np.asarray(array)
    return LazyArray(values.shape, values.dtype, lambda: iter([values]))
