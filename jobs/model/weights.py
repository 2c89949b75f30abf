"""Filling a decoder from a Hugging Face checkpoint, with lalamo's loader."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise

from jaxtyping import Array
from lalamo.model_import.loaders.huggingface import (
    load_huggingface_decoder,
    load_input_embedding_matrix,
    load_linear,
    load_rmsnorm,
)
from lalamo.modules import Decoder
from lalamo.modules.transformer_layer import TransformerLayer
from lalamo.utils.parameter_path import ParameterPath

from ..inputs.architecture import Architecture, Attention, Experts

type _Readers = dict[str, Callable[[], Array]]

_ROOT = ParameterPath("model")


@dataclass(frozen=True)
class _Tensors(Mapping[str, Array]):
    """Reads each tensor only when it is asked for."""

    readers: _Readers

    def __getitem__(self, name: str) -> Array:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def load_weights(
    decoder: Decoder, model: Architecture, stored: Mapping[str, Array], names: Mapping[str, str]
) -> Decoder:
    """`names` gives the stored name of each tensor, as `check_tensors` found them."""
    # Many parts are cut from one stacked tensor, and the loader goes through a few such tensors in turn.
    read_stacked = lru_cache(maxsize=4)(stored.__getitem__)
    readers: _Readers = {name: partial(stored.__getitem__, stored_name) for name, stored_name in names.items()}
    for index, layer in enumerate(model.layers):
        mixer, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        if isinstance(layer.mixer, Attention) and model.model_type == "phi3":
            queries, keys = (count * layer.mixer.head_size for count in (layer.mixer.heads, layer.mixer.groups))
            readers |= _split(readers, mixer, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
            readers |= _split(readers, mlp, "gate_up_proj", gate_proj=layer.mlp.width, up_proj=layer.mlp.width)
        if isinstance(layer.mixer, Attention) and layer.mixer.values_are_keys:
            for part in ("weight", "bias"):
                if read := readers.get(f"{mixer}.k_proj.{part}"):
                    readers[f"{mixer}.v_proj.{part}"] = read
        if isinstance(layer.mlp, Experts) and layer.mlp.clipped:
            parts = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
            for part in parts:
                del readers[f"{mlp}.experts.{part}"]
            stacked = [partial(read_stacked, names[f"{mlp}.experts.{part}"]) for part in parts]
            for expert in range(layer.mlp.count):
                readers |= _gpt_oss_expert(f"{mlp}.experts", expert, *stacked)
    tensors = _Tensors(readers)
    return _with_per_layer_parts(load_huggingface_decoder(decoder, tensors), tensors)


def _split(readers: _Readers, module: str, fused: str, **rows: int) -> _Readers:
    def read(start: int, stop: int) -> Array:
        return readers[f"{module}.{fused}.weight"]()[start:stop]

    bounds = pairwise(accumulate(rows.values(), initial=0))
    return {f"{module}.{name}.weight": partial(read, *each) for name, each in zip(rows, bounds, strict=True)}


def _gpt_oss_expert(module: str, expert: int, *stacked: Callable[[], Array]) -> _Readers:
    """GPT-OSS stores its experts transposed, with the gate's outputs between those of the up projection."""
    gate_up, gate_up_bias, down, down_bias = stacked
    parts: _Readers = {
        "gate_proj.weight": lambda: gate_up()[expert, :, 0::2].T,
        "gate_proj.bias": lambda: gate_up_bias()[expert, 0::2],
        "up_proj.weight": lambda: gate_up()[expert, :, 1::2].T,
        "up_proj.bias": lambda: gate_up_bias()[expert, 1::2] + 1,
        "down_proj.weight": lambda: down()[expert].T,
        "down_proj.bias": lambda: down_bias()[expert],
    }
    return {f"{module}.{expert}.{name}": read for name, read in parts.items()}


def _with_per_layer_parts(decoder: Decoder, tensors: _Tensors) -> Decoder:
    """Loads what Gemma 4 has beyond other decoders, which lalamo's general loader leaves empty."""

    def filled(index: int, layer: TransformerLayer) -> TransformerLayer:
        path = _ROOT / "layers" / index
        if layer.post_layer_scalar is not None:
            layer = replace(layer, post_layer_scalar=tensors[path / "layer_scalar"])
        if layer.ple is None:
            return layer
        gate = load_linear(layer.ple.gate, tensors, path / "per_layer_input_gate")
        projection = load_linear(layer.ple.projection, tensors, path / "per_layer_projection")
        norm = load_rmsnorm(layer.ple.norm, tensors, path / "post_per_layer_input_norm")
        return replace(layer, ple=replace(layer.ple, gate=gate, projection=projection, norm=norm))

    if (table := decoder.per_layer_embedding) is not None:
        table = replace(
            table,
            token_embedding=load_input_embedding_matrix(
                table.token_embedding, tensors, _ROOT / "embed_tokens_per_layer"
            ),
            model_projection=load_linear(table.model_projection, tensors, _ROOT / "per_layer_model_projection"),
            projection_norm=load_rmsnorm(table.projection_norm, tensors, _ROOT / "per_layer_projection_norm"),
        )
    layers = tuple(filled(*each) for each in enumerate(decoder.transformer.layers))
    return replace(decoder, per_layer_embedding=table, transformer=replace(decoder.transformer, layers=layers))
