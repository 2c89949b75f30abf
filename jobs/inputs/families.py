"""How each family of models turns its config into an `Architecture`.

Each function reads the keys that transformers' model of that family reads, and refuses a value that lalamo cannot
compute. lalamo's own readers are not used, because they drop keys such as `rope_scaling` and `layer_types`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .architecture import Activation, Architecture, Attention, DeltaNet, Dense, Experts, Layer, Norm, ShortConvolution
from .configs import Config
from .rope import read_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    "quick_gelu": "quick_gelu",
}


def read_architecture(config: Config) -> Architecture:
    if config.get("is_causal") is False:
        config.refuse("is_causal", "the lanes need causal attention")
    if config.get("use_bidirectional_attention") in (True, "all"):
        config.refuse("use_bidirectional_attention", "the lanes need causal attention")
    family = FAMILIES[config.model_type]
    overridden = {key for layer in (config.get("per_layer_config") or {}).values() for key in layer}
    if overridden - ({"head_dim", "num_key_value_heads"} if family is _gemma4 else set()):
        config.refuse("per_layer_config", "these keys cannot differ between layers")
    return family(config)


# The parts that families share.


def _layer_types(config: Config, other: str = _SLIDING) -> list[str]:
    types: list[str] = config["layer_types"]
    if len(types) != config.size("num_hidden_layers") or set(types) - {_FULL, other}:
        config.refuse("layer_types", f"each of the num_hidden_layers layers must be {_FULL} or {other}")
    return types


def _attention(config: Config, layer_type: str = _FULL, *, partial_rope: bool = False, **fields: Any) -> Attention:
    heads, groups = config.size("num_attention_heads"), config.size("num_key_value_heads")
    if heads % groups:
        config.refuse("num_key_value_heads", "that does not divide num_attention_heads")
    head_size = config.get("head_dim") or config.size("hidden_size") // heads
    rope = read_rope(config, layer_type, head_size, allows_partial=partial_rope)
    window = config.size("sliding_window") if layer_type == _SLIDING else None
    return Attention(heads=heads, groups=groups, head_size=head_size, rope=rope, window=window, **fields)


def _biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("input_biases", "output_biases"), bool(config.get("attention_bias")))


def _dense(config: Config, key: str = "hidden_act", *, biases: bool = False) -> Dense:
    if config[key] not in _ACTIVATIONS:
        config.refuse(key, f"lalamo has only {', '.join(_ACTIVATIONS)}")
    return Dense(config.size("intermediate_size"), _ACTIVATIONS[config[key]], biases)


def _experts(config: Config, count_key: str, width_key: str, clipped: tuple[float, float] | None = None) -> Experts:
    count, active = config.size(count_key), config.size("num_experts_per_tok")
    if active > count:
        config.refuse("num_experts_per_tok", f"there are only {count} experts")
    return Experts(count=count, active=active, width=config.size(width_key), clipped=clipped)


def _model(config: Config, layers: Iterable[Layer], norm: Norm | None = None, **fields: Any) -> Architecture:
    norm, layers = norm or Norm(float(config["rms_norm_eps"])), tuple(layers)
    dense_widths = [layer.mlp.width for layer in layers if isinstance(layer.mlp, Dense)]
    return Architecture(
        model_type=config.model_type,
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        mlp_width=min(dense_widths, default=layers[0].mlp.width),
        tied=config["tie_word_embeddings"],
        layers=layers,
        norm=norm,
        **{"output_norm": norm, **fields},
    )


def _uniform(config: Config, mixer: Attention, mlp: Dense) -> list[Layer]:
    return [Layer(mixer, mlp)] * config.size("num_hidden_layers")


def _one_layer_type(config: Config) -> str:
    return _FULL if config.get("sliding_window") is None else _SLIDING


# The families.


def _llama(config: Config) -> Architecture:
    mlp = _dense(config, biases=config["mlp_bias"])
    return _model(config, _uniform(config, _attention(config, **_biases(config)), mlp))


def _granite(config: Config) -> Architecture:
    """Granite multiplies what each layer adds to the hidden state, and lalamo cannot.

    Dividing the whole hidden state by that number does the same with the weights untouched, since only norms read it.
    """
    residual = float(config["residual_multiplier"])
    for key in ("residual_multiplier", "logits_scaling"):
        if config[key] <= 0:
            config.refuse(key, "it must be positive")
    mixer = _attention(config, scale=float(config["attention_multiplier"]), **_biases(config))
    return _model(
        config,
        _uniform(config, mixer, _dense(config, biases=config["mlp_bias"])),
        Norm(config["rms_norm_eps"] / residual**2),
        embedding_scale=config["embedding_multiplier"] / residual,
        logit_scale=1 / config["logits_scaling"],
    )


def _mistral(config: Config) -> Architecture:
    return _model(config, _uniform(config, _attention(config, _one_layer_type(config)), _dense(config)))


def _phi3(config: Config) -> Architecture:
    mixer = _attention(config, _one_layer_type(config), partial_rope=True)
    return _model(config, _uniform(config, mixer, _dense(config)))


def _by_layer_type(config: Config, **fields: Any) -> Architecture:
    return _model(config, (Layer(_attention(config, kind, **fields), _dense(config)) for kind in _layer_types(config)))


def _qwen2(config: Config) -> Architecture:
    return _by_layer_type(config, input_biases=True)


def _qwen3(config: Config) -> Architecture:
    return _by_layer_type(config, norm="weighted", **_biases(config))


def _without_rope(config: Config, mixers: list[Attention], key: str) -> list[Attention]:
    """Takes the rotary embedding from the layers for which the list at `key` has a zero."""
    if len(config[key]) < len(mixers):
        config.refuse(key, "it needs an entry for each layer")
    return [mixer if kept else replace(mixer, rope=None) for mixer, kept in zip(mixers, config[key], strict=False)]


def _smollm3(config: Config) -> Architecture:
    mixers = [_attention(config, kind, **_biases(config)) for kind in _layer_types(config)]
    mlp = _dense(config, biases=config["mlp_bias"])
    return _model(config, (Layer(mixer, mlp) for mixer in _without_rope(config, mixers, "no_rope_layers")))


def _gemma(config: Config, logit_cap: float | None, **fields: Any) -> Architecture:
    fields |= {"scale": config["query_pre_attn_scalar"] ** -0.5, **_biases(config)}
    mlp, norm = _dense(config, "hidden_activation"), Norm(float(config["rms_norm_eps"]), 1.0, in_float32=True)
    layers = (Layer(_attention(config, kind, **fields), mlp) for kind in _layer_types(config))
    return _model(
        config, layers, norm, post_norm=norm, embedding_scale=config["hidden_size"] ** 0.5, logit_cap=logit_cap
    )


def _gemma2(config: Config) -> Architecture:
    return _gemma(config, config.get("final_logit_softcapping"), soft_cap=config.get("attn_logit_softcapping"))


def _gemma3(config: Config) -> Architecture:
    # transformers never caps Gemma 3's attention scores, and caps its logits only in the model without vision.
    cap = config.get("final_logit_softcapping") if config.model_type == "gemma3_text" else None
    return _gemma(config, cap, norm="weighted")


def _gemma4(config: Config) -> Architecture:
    if config.get("enable_moe_block"):
        config.refuse("enable_moe_block", "lalamo has no experts beside a dense MLP")
    if config["rms_norm_eps"] != 1e-6:
        config.refuse("rms_norm_eps", "lalamo normalizes Gemma 4's values only with 1e-06")
    table = None
    if channels := config.get("hidden_size_per_layer_input"):
        table = config.size("vocab_size_per_layer_input"), channels
        if table[0] < config.size("vocab_size"):
            config.refuse("vocab_size_per_layer_input", "that leaves some of vocab_size's tokens without a row")
    types, mlp, layers = _layer_types(config), _dense(config, "hidden_activation"), []
    overrides = {int(index): keys for index, keys in (config.get("per_layer_config") or {}).items()}
    first_sharing = len(types) - config["num_kv_shared_layers"]
    sources = {kind: index for index, kind in enumerate(types[:first_sharing])}
    if set(sources) != set(types):
        config.refuse("num_kv_shared_layers", "that leaves a layer with no earlier one of its type to share from")
    for index, kind in enumerate(types):
        shares = index >= first_sharing
        mixer = _attention(
            replace(config, values={**config.values, **overrides.get(index, {})}),
            kind,
            scale=1.0,
            norm="weighted",
            normalizes_values=True,
            values_are_keys=config["attention_k_eq_v"] and kind == _FULL,
            shares_from=sources[kind] if shares else None,
            **_biases(config),
        )
        layers.append(
            Layer(mixer, replace(mlp, width=2 * mlp.width) if shares and config["use_double_wide_mlp"] else mlp)
        )
    norm = Norm(config["rms_norm_eps"], in_float32=True)
    return _model(
        config,
        layers,
        norm,
        post_norm=norm,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=config.get("final_logit_softcapping"),
        scales_layer_outputs=True,
        per_layer_table=table,
    )


def _gpt_oss(config: Config) -> Architecture:
    clipped = float(config["swiglu_alpha"]), float(config["swiglu_limit"])
    mlp = _experts(config, "num_local_experts", "intermediate_size", clipped)
    layers = (Layer(_attention(config, kind, has_sinks=True, **_biases(config)), mlp) for kind in _layer_types(config))
    return _model(config, layers, Norm(float(config["rms_norm_eps"]), in_float32=True))


def _lfm2(config: Config) -> Architecture:
    if config["conv_bias"]:
        config.refuse("conv_bias", "lalamo's short convolution has no biases in its projections")
    width = config.size("intermediate_size")
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (multiplier := config.get("block_ffn_dim_multiplier")) is not None:
            width = int(multiplier * width)
            width += -width % config.size("block_multiple_of")
    attention, convolution = _attention(config, norm="weighted"), ShortConvolution(config.size("conv_L_cache"))
    layers = (
        Layer(attention if kind == _FULL else convolution, Dense(width, "silu"))
        for kind in _layer_types(config, "conv")
    )
    return _model(config, layers, Norm(float(config["norm_eps"])))


def _muse_glimmer(config: Config) -> Architecture:
    if config["attention_bias"]:
        config.refuse("attention_bias", "lalamo cannot give biases to the queries, keys and values but not the gate")
    scale = config["qk_scale_factor"] * config.size("head_dim") ** -0.5
    mixers = [
        _attention(config, kind, scale=scale, norm="weightless", gate="gate_proj") for kind in _layer_types(config)
    ]
    mlp, norm = _dense(config, "hidden_activation"), Norm(float(config["rms_norm_eps"]), 1.0, in_float32=True)
    return _model(
        config,
        (Layer(mixer, mlp) for mixer in _without_rope(config, mixers, "layer_rope_theta")),
        norm,
        output_norm=replace(norm, offset=None),
        post_norm=replace(norm, epsilon=float(config["post_norm_eps"])),
        normalizes_embeddings=True,
        logit_scale=float(config["output_multiplier"]),
        logit_cap=config.get("final_logit_softcapping"),
    )


def _qwen_hybrid(config: Config, has_experts: Callable[[int], bool]) -> Architecture:
    if _ACTIVATIONS.get(config["hidden_act"]) != "silu":
        config.refuse("hidden_act", "lalamo's DeltaNet has only silu")
    attention = _attention(config, partial_rope=True, norm="weighted", gate="q_proj", **_biases(config))
    delta_net = DeltaNet(
        heads=config.size("linear_num_value_heads"),
        groups=config.size("linear_num_key_heads"),
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        kernel=config.size("linear_conv_kernel_dim"),
    )

    def mlp(index: int) -> Dense | Experts:
        if not has_experts(index):
            return _dense(config)
        if config["shared_expert_intermediate_size"] != config["moe_intermediate_size"]:
            config.refuse("shared_expert_intermediate_size", "lalamo needs it to equal moe_intermediate_size")
        return _experts(config, "num_experts", "moe_intermediate_size")

    types = _layer_types(config, "linear_attention")
    layers = (Layer(attention if kind == _FULL else delta_net, mlp(index)) for index, kind in enumerate(types))
    return _model(config, layers, Norm(float(config["rms_norm_eps"]), 1.0))


def _qwen3_5(config: Config) -> Architecture:
    return _qwen_hybrid(config, lambda _: "moe" in config.model_type)


def _qwen3_next(config: Config) -> Architecture:
    if config["num_experts"] and not config["norm_topk_prob"]:
        config.refuse("norm_topk_prob", "lalamo always makes the chosen experts' shares add up to 1")
    step, dense = config.size("decoder_sparse_step"), config["mlp_only_layers"]
    return _qwen_hybrid(config, lambda index: config["num_experts"] and index not in dense and (index + 1) % step == 0)


# By `model_type`. transformers reads a `mistral` config that has `layer_types` as `ministral`.
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "gemma4": _gemma4,
    "gemma4_text": _gemma4,
    "gpt_oss": _gpt_oss,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "ministral": _by_layer_type,
    "mistral": _mistral,
    "muse_glimmer": _muse_glimmer,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5,
    "qwen3_5_text": _qwen3_5,
    "qwen3_next": _qwen3_next,
    "smollm3": _smollm3,
}
