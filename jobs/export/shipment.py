"""A lalamo model taken apart into the tensors that transformers names. Each is read only when it is written."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from lalamo import LanguageModel
from lalamo.weight_matrix import FullPrecisionMatrix

from ..formats import NumberFormat
from ..inputs.tensors import EMBEDDINGS, HEAD
from ..model.layers import AnyMatrix, LayerPath, embedding_layers, linear_layers, stored_weights
from ..model.lazy import LazyArray
from ..outputs.base_model import BaseModel
from ..quant.grid import Rounded
from ..quant.packing import Packed, stored_arrays, unpack
from ..tokens.saved_template import load_template
from ..tokens.template import ChatTemplate
from .description import Description, describe

# A matrix is unpacked and converted this many weights at a time.
_BAND_WEIGHTS = 2**22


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
    formats: Mapping[LayerPath, NumberFormat]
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
        model = self.description
        queries, keys = model.heads * model.head_size, model.groups * model.head_size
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
        # For each of lalamo's matrices, the modules that it joins, with their numbers of rows.
        joined = {
            ("mixer", "qkvg_projection"): {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            ("mixer", "out_projection"): {"o_proj": model.width},
            ("mlp", "up_projection"): {"up_proj": model.mlp_width, "gate_proj": model.mlp_width},
            ("mlp", "down_projection"): {"down_proj": model.width},
        }
        for (half, name), modules in joined.items():
            linear = getattr(getattr(layer, half), name)
            path = (".transformer", ".layers", f"[{index}]", f".{half}", f".{name}", ".weights")
            for module, bounds in zip(modules, pairwise(accumulate(modules.values(), initial=0)), strict=True):
                prefix, rows = f"{'self_attn' if half == 'mixer' else half}.{module}", slice(*bounds)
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

        def unpacked() -> Iterator[Rounded]:
            arrays = list(map(np.asarray, stored_arrays(matrix)))
            return (unpack(Packed._make(array[band] for array in arrays), format) for band in bands)

        return QuantizedTensor(shape, format, unpacked)


def _vector(array: Any) -> LazyArray:
    values = np.asarray(array)
    return LazyArray(values.shape, values.dtype, lambda: iter([values]))
