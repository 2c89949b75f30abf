"""Filling a decoder from a Hugging Face checkpoint, with lalamo's loader."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

from jax import lax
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

type _Tensors = dict[str, Array]

_ROOT = ParameterPath("model")


def load_weights(decoder: Decoder, model: Architecture, stored: Mapping[str, Array]) -> Decoder:
    """`stored` has the names that `check_tensors` gives. This is traced, so cutting a tensor up reads nothing."""
    tensors = dict(stored)
    for index, layer in enumerate(model.layers):
        mixer, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        if isinstance(layer.mixer, Attention) and model.model_type == "phi3":
            queries, keys = (count * layer.mixer.head_size for count in (layer.mixer.heads, layer.mixer.groups))
            tensors |= _split(tensors, mixer, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
            tensors |= _split(tensors, mlp, "gate_up_proj", gate_proj=layer.mlp.width, up_proj=layer.mlp.width)
        if isinstance(layer.mixer, Attention) and layer.mixer.values_are_keys:
            for part in ("weight", "bias"):
                if f"{mixer}.k_proj.{part}" in tensors:
                    tensors[f"{mixer}.v_proj.{part}"] = tensors[f"{mixer}.k_proj.{part}"]
        if isinstance(layer.mlp, Experts) and layer.mlp.clipped:
            parts = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
            stacked = [tensors.pop(f"{mlp}.experts.{part}") for part in parts]
            for expert in range(layer.mlp.count):
                of_expert = (lax.index_in_dim(each, expert, keepdims=False) for each in stacked)
                tensors |= _gpt_oss_expert(f"{mlp}.experts.{expert}", *of_expert)
    return _with_per_layer_parts(load_huggingface_decoder(decoder, tensors), tensors)


def _split(tensors: _Tensors, module: str, fused: str, **rows: int) -> _Tensors:
    whole, bounds = tensors[f"{module}.{fused}.weight"], pairwise(accumulate(rows.values(), initial=0))
    return {f"{module}.{name}.weight": lax.slice_in_dim(whole, *each) for name, each in zip(rows, bounds, strict=True)}


def _gpt_oss_expert(module: str, gate_up: Array, gate_up_bias: Array, down: Array, down_bias: Array) -> _Tensors:
    """GPT-OSS stores its experts transposed, with the gate's outputs between those of the up projection."""
    parts = {
        "gate_proj.weight": lax.slice_in_dim(gate_up.T, 0, None, stride=2),
        "gate_proj.bias": lax.slice_in_dim(gate_up_bias, 0, None, stride=2),
        "up_proj.weight": lax.slice_in_dim(gate_up.T, 1, None, stride=2),
        "up_proj.bias": lax.slice_in_dim(gate_up_bias, 1, None, stride=2) + 1,
        "down_proj.weight": down.T,
        "down_proj.bias": down_bias,
    }
    return {f"{module}.{name}": tensor for name, tensor in parts.items()}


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
