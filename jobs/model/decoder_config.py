"""The lalamo config that computes an `Architecture`."""

from dataclasses import replace

from lalamo.modules import DecoderConfig, PLELayerConfig, PLEModelConfig
from lalamo.modules import rope as ropes
from lalamo.modules.activations import GELU, SiLU
from lalamo.modules.embedding import TiedEmbeddingConfig, UntiedEmbeddingConfig
from lalamo.modules.linear import LinearConfig
from lalamo.modules.mlp import DenseMLPConfig, MixtureOfExpertsConfig, SoftmaxRouting
from lalamo.modules.normalization import NormalizationConfig, UpcastMode
from lalamo.modules.token_mixers.attention import AttentionConfig
from lalamo.modules.token_mixers.convolutions import SeparableCausalConvConfig
from lalamo.modules.token_mixers.deltanet import DeltaNetConfig
from lalamo.modules.token_mixers.short_conv import ShortConvConfig
from lalamo.modules.transformer import TransformerConfig
from lalamo.modules.transformer_layer import TransformerLayerConfig

from ..inputs.architecture import Architecture, Attention, DeltaNet, Dense, Experts, Layer, Norm, Rope, ShortConvolution

_LINEAR = LinearConfig()
_CONVOLUTION = SeparableCausalConvConfig(has_biases=False)
_ACTIVATIONS = {"silu": SiLU(), "quick_gelu": SiLU(alpha=1.702), "gelu": GELU(approximate=False), "gelu_tanh": GELU()}
_ROPES: dict[str, type[ropes.RoPEConfig]] = {
    "default": ropes.UnscaledRoPEConfig,
    "linear": ropes.LinearScalingRoPEConfig,
    "llama3": ropes.LlamaRoPEConfig,
    "yarn": ropes.YARNRoPEConfig,
    "longrope": ropes.LongRoPEConfig,
}


def to_decoder_config(model: Architecture) -> DecoderConfig:
    embedding = TiedEmbeddingConfig if model.tied else UntiedEmbeddingConfig
    per_layer = None
    if model.per_layer_table:
        rows, channels = model.per_layer_table
        per_layer = PLEModelConfig(
            ple_dim=channels,
            num_layers=len(model.layers),
            ple_vocab_size=rows,
            ple_embed_scale=channels**0.5,
            model_projection_scale=model.width**-0.5,
            input_scale=2.0**-0.5,
            linear_config=_LINEAR,
            norm_config=_norm(model.norm),
        )
    return DecoderConfig(
        embedding_config=embedding(model.embedding_scale, model.logit_cap, model.logit_scale),
        transformer_config=TransformerConfig(
            layer_configs=tuple(_layer(model, layer) for layer in model.layers),
            output_norm_config=_norm(model.output_norm),
            model_dim=model.width,
            hidden_dim=model.mlp_width,
        ),
        vocab_size=model.vocabulary,
        ple_model_config=per_layer,
        embedding_norm_config=_weightless(model.norm) if model.normalizes_embeddings else None,
    )


def _norm(norm: Norm, *, has_scale: bool = True) -> NormalizationConfig:
    mode = UpcastMode.FULL_LAYER if norm.in_float32 else UpcastMode.ONLY_NORMALIZATION
    return NormalizationConfig(
        epsilon=norm.epsilon, scale_offset=norm.offset, upcast_mode=mode, subtract_mean=False, has_scale=has_scale
    )


def _weightless(norm: Norm) -> NormalizationConfig:
    return _norm(Norm(norm.epsilon), has_scale=False)


def _rope(rope: Rope) -> ropes.RoPEConfig:
    return _ROPES[rope.kind](base=rope.base, max_sequence_length=rope.longest, head_dim=rope.channels, **rope.scaling)


def _layer(model: Architecture, layer: Layer) -> TransformerLayerConfig:
    attention = layer.mixer if isinstance(layer.mixer, Attention) else None
    post_norm = _norm(model.post_norm) if model.post_norm else None
    per_layer, has_own_width = None, isinstance(layer.mlp, Dense) and layer.mlp.width != model.mlp_width
    if model.per_layer_table and isinstance(layer.mlp, Dense):
        per_layer = PLELayerConfig(
            _LINEAR, _norm(model.norm), model.per_layer_table[1], _ACTIVATIONS[layer.mlp.activation]
        )
    return TransformerLayerConfig(
        pre_mixer_norm_config=_norm(model.norm),
        mixer_config=_mixer(layer.mixer, model.norm),
        post_mixer_norm_config=post_norm,
        pre_mlp_norm_config=_norm(model.norm),
        mlp_config=_dense(layer.mlp) if isinstance(layer.mlp, Dense) else _experts(layer.mlp),
        post_mlp_norm_config=post_norm,
        hidden_dim=layer.mlp.width if has_own_width else None,
        ple_config=per_layer,
        has_post_layer_scalar=model.scales_layer_outputs,
        kv_source_layer_index=attention.shares_from if attention else None,
        rope_config=_rope(attention.rope) if attention and attention.rope else None,
    )


def _mixer(
    mixer: Attention | DeltaNet | ShortConvolution, norm: Norm
) -> AttentionConfig | DeltaNetConfig | ShortConvConfig:
    if isinstance(mixer, Attention):
        return _attention(mixer, norm)
    if isinstance(mixer, ShortConvolution):
        return ShortConvConfig(
            in_projection_config=_LINEAR,
            conv_config=_CONVOLUTION,
            out_projection_config=_LINEAR,
            kernel_size=mixer.kernel,
        )
    return DeltaNetConfig(
        in_proj_config=_LINEAR,
        conv_config=_CONVOLUTION,
        out_proj_config=_LINEAR,
        norm_config=_norm(Norm(norm.epsilon)),
        num_heads=mixer.heads,
        num_groups=mixer.groups,
        head_dim=mixer.key_size,
        value_head_dim=mixer.value_size,
        kernel_size=mixer.kernel,
    )


def _attention(mixer: Attention, norm: Norm) -> AttentionConfig:
    head_norm = {"weighted": _norm(norm), "weightless": _weightless(norm), None: None}[mixer.norm]
    scale = mixer.scale
    if mixer.rope and mixer.rope.gain != 1:
        scale = (mixer.head_size**-0.5 if scale is None else scale) * mixer.rope.gain**2
    return AttentionConfig(
        qkvg_projection_config=_LINEAR,
        out_projection_config=_LINEAR,
        query_norm_config=head_norm,
        key_norm_config=head_norm,
        logit_soft_cap=mixer.soft_cap,
        has_sinks=mixer.has_sinks,
        has_qkvg_biases=mixer.input_biases,
        has_out_biases=mixer.output_biases,
        num_heads=mixer.heads,
        num_groups=mixer.groups,
        head_dim=mixer.head_size,
        is_causal=True,
        scale=scale,
        sliding_window_size=mixer.window,
        has_gate=mixer.gate is not None,
        normalize_values=mixer.normalizes_values,
        is_kv_sharing=mixer.shares_from is not None,
    )


def _dense(mlp: Dense) -> DenseMLPConfig:
    return DenseMLPConfig(
        linear_config=_LINEAR,
        activation=_ACTIVATIONS[mlp.activation],
        has_up_biases=mlp.biases,
        has_down_biases=mlp.biases,
        up_clipping=None,
        gate_clipping=None,
    )


def _experts(mlp: Experts) -> MixtureOfExpertsConfig:
    expert = _dense(Dense(mlp.width, "silu", biases=bool(mlp.clipped)))
    if mlp.clipped:
        slope, limit = mlp.clipped
        # GPT-OSS adds 1 after it clips. The import adds it to the bias, so the bounds move by 1.
        expert = replace(
            expert, activation=SiLU(slope), up_clipping=(1 - limit, 1 + limit), gate_clipping=(None, limit)
        )
    return MixtureOfExpertsConfig(
        num_routed_experts=mlp.count,
        num_active_routed_experts=mlp.active,
        routing_function=SoftmaxRouting(),
        router_config=_LINEAR,
        router_has_biases=bool(mlp.clipped),
        expert_config=expert,
        gate_config=None if mlp.clipped else _LINEAR,
        num_shared_experts=0 if mlp.clipped else 1,
        expert_hidden_dim=mlp.width,
    )
