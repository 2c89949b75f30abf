"""What a model computes, in the few terms that other engines have. It is read from lalamo's config of the decoder."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from launcher.lane import LaneError

type Family = Literal["llama", "mistral", "qwen2", "qwen3", "gemma3"]
type _Config = Mapping[str, Any]

# By Hugging Face's `model_type`.
FAMILIES: dict[str, Family] = {
    "llama": "llama",
    "mistral": "mistral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
}

_ONLY = "Only Llama, Mistral, Qwen2, Qwen3 and Gemma 3 can be written for other engines"
# For each of lalamo's classes, Hugging Face's `rope_type`, and its names for the class's fields.
_SCALED = {"factor": "scaling_factor"}
_EXTENDED = _SCALED | {"original_max_position_embeddings": "original_context_length"}
_ROPES: dict[str, tuple[str, dict[str, str]]] = {
    "UnscaledRoPEConfig": ("default", {}),
    "LinearScalingRoPEConfig": ("linear", _SCALED),
    "LlamaRoPEConfig": (
        "llama3",
        _EXTENDED | {"low_freq_factor": "low_frequency_factor", "high_freq_factor": "high_frequency_factor"},
    ),
    "YARNRoPEConfig": ("yarn", _EXTENDED | {name: name for name in ("beta_fast", "beta_slow", "truncate")}),
}
# What lalamo can compute and none of the families has. Each is null or false in their configs.
_FOREIGN_TO_DECODER = ("ple_model_config", "embedding_norm_config")
_FOREIGN_TO_LAYER = ("mixer_conv_config", "mlp_conv_config", "hidden_dim", "ple_config", "has_post_layer_scalar")
_FOREIGN_TO_ATTENTION = ("logit_soft_cap", "has_sinks", "has_gate", "normalize_values", "is_kv_sharing")


@dataclass(frozen=True)
class Rope:
    base: float
    # As Hugging Face's `rope_scaling`. It is empty if the frequencies are not scaled.
    scaling: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Description:
    family: Family
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    groups: int
    head_size: int
    longest: int
    epsilon: float
    tied: bool
    # By its name in transformers.
    activation: str
    input_biases: bool
    output_biases: bool
    mlp_biases: bool
    # For each layer, whether it attends only to the last `window` tokens.
    slides: tuple[bool, ...]
    window: int | None
    rope: Rope
    # Only in Gemma 3 can these three be other than `rope`, the inverse square root of the head size, and None.
    sliding_rope: Rope
    attention_scale: float
    logit_cap: float | None

    @property
    def window_period(self) -> int | None:
        """N, if every Nth layer attends to all tokens and the others slide."""
        period = (*self.slides, False).index(False) + 1
        return period if all(slides == bool(layer % period) for layer, slides in enumerate(self.slides, 1)) else None


def describe(decoder: _Config, model_type: str | None) -> Description:
    """`model_type` is that of the model's source. Without it, the family is told from the layers."""
    if model_type is not None and model_type not in FAMILIES:
        raise LaneError(f"its model_type is {model_type!r}. {_ONLY}. Keep `target: lalamo`.")
    if problem := next(_foreign_parts(decoder), None):
        raise LaneError(f"it has {problem}. {_ONLY}, as transformers has them. Keep `target: lalamo`.")
    transformer, embedding = decoder["transformer_config"], decoder["embedding_config"]
    first, *_ = layers = transformer["layer_configs"]
    mixer, mlp = first["mixer_config"], first["mlp_config"]
    windows = [layer["mixer_config"]["sliding_window_size"] for layer in layers]
    ropes = {bool(window): _rope(layer["rope_config"]) for window, layer in zip(windows, layers, strict=True)}
    return Description(
        family=FAMILIES[model_type] if model_type else _family_of(first),
        vocabulary=decoder["vocab_size"],
        width=transformer["model_dim"],
        mlp_width=transformer["hidden_dim"],
        heads=mixer["num_heads"],
        groups=mixer["num_groups"],
        head_size=mixer["head_dim"],
        longest=first["rope_config"]["max_sequence_length"],
        epsilon=transformer["output_norm_config"]["epsilon"],
        tied=embedding["type"] == "TiedEmbeddingConfig",
        activation=_activation(mlp["activation"]),
        input_biases=mixer["has_qkvg_biases"],
        output_biases=mixer["has_out_biases"],
        mlp_biases=mlp["has_up_biases"],
        slides=tuple(map(bool, windows)),
        window=next(filter(None, windows), None),
        rope=ropes.get(False) or ropes[True],
        sliding_rope=ropes.get(True) or ropes[False],
        attention_scale=mixer["scale"] or mixer["head_dim"] ** -0.5,
        logit_cap=embedding["logit_soft_cap"],
    )


def _family_of(layer: _Config) -> Family:
    mixer = layer["mixer_config"]
    if mixer["query_norm_config"]:
        return "gemma3" if layer["post_mixer_norm_config"] else "qwen3"
    if mixer["has_qkvg_biases"] and not mixer["has_out_biases"]:
        return "qwen2"
    return "mistral" if mixer["sliding_window_size"] else "llama"


def _activation(config: _Config) -> str:
    if config["type"] == "SiLU":
        return "silu" if config["alpha"] == 1 else "quick_gelu"
    return "gelu_pytorch_tanh" if config["approximate"] else "gelu"


def _rope(config: _Config) -> Rope:
    kind, names = _ROPES[config["type"]]
    scaling = {theirs: config[ours] for theirs, ours in names.items()}
    return Rope(config["base"], {"rope_type": kind, **scaling} if scaling else {})


def _foreign_parts(decoder: _Config) -> Iterator[str]:
    """What the decoder has that its nearest family cannot say. Later checks rely on the earlier ones."""
    transformer, embedding = decoder["transformer_config"], decoder["embedding_config"]
    layers = transformer["layer_configs"]
    for layer in layers:
        mixer, rope = layer["mixer_config"], layer["rope_config"]
        if mixer["type"] != "AttentionConfig" or layer["mlp_config"]["type"] != "DenseMLPConfig":
            yield "layers other than attention and a dense MLP"
        parts = (decoder, _FOREIGN_TO_DECODER), (layer, _FOREIGN_TO_LAYER), (mixer, _FOREIGN_TO_ATTENTION)
        yield from (f"lalamo's `{key}`" for config, keys in parts for key in keys if config.get(key))
        if not rope or rope["type"] not in _ROPES or rope["head_dim"] != mixer["head_dim"]:
            yield "a rotary embedding that is not plain, linear, Llama 3's or YaRN, or not on whole heads"
    family, mixer = _family_of(layers[0]), layers[0]["mixer_config"]
    is_gemma = family == "gemma3"
    if bool(layers[0]["post_mixer_norm_config"]) != is_gemma or bool(embedding["input_scale"]) != is_gemma:
        yield "norms after its layers or a scaled embedding, unlike its family"
    if embedding["logit_scale"] or (embedding["logit_soft_cap"] and not is_gemma):
        yield "scaled or capped logits"
    if not is_gemma and not math.isclose(mixer["scale"] or mixer["head_dim"] ** -0.5, mixer["head_dim"] ** -0.5):
        yield "attention scores with a scale of their own, as from `attention_factor` or `mscale` in `rope_scaling`"
    sliding = [layer for layer in layers if layer["mixer_config"]["sliding_window_size"]]
    if is_gemma and any(layer["rope_config"]["type"] != "UnscaledRoPEConfig" for layer in sliding):
        yield "a scaled rotary embedding in its sliding layers"
    if family in ("llama", "mistral") and 0 < len(sliding) < len(layers):
        yield "a window in only some of its layers"
