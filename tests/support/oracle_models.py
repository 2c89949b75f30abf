"""The tiny models that are compared with transformers. The manual's table of architectures is made from this list.

Run in a Python with PyTorch, this file saves each model into a folder, with the logits that transformers gives it.
"""

import json
import sys
from pathlib import Path

TOKENS = [[(7 * position * position + 31 * position + 5) % 384 for position in range(24)]]
SIZES = {
    "vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2,
}  # fmt: skip


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **more}}


ONE_LAYER = {"num_hidden_layers": 1}
BIASES, TIED, UNTIED = {"attention_bias": True}, {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {**WINDOW, "head_dim": 32, "query_pre_attn_scalar": 24}
GEMMA3_ROPE = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": {"rope_theta": 50.0},
}
GEMMA4 = {**WINDOW, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 6.0, 8.0], "partial_rotary_factor": 0.5}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


def wrapped(text, vision, **more):
    return {"text_config": SIZES | text, "vision_config": vision, **more}


# The `model_type`, what the variant has, and its config keys beyond SIZES.
MODELS = [
    ("llama", "llama3 RoPE, biases, head size", {**rope("llama3", **YARN, low_freq_factor=1.0, high_freq_factor=4.0), **BIASES, "mlp_bias": True, "head_dim": 8, **ONE_LAYER}),
    ("llama", "dynamic RoPE, tied, exact GELU", {**rope("dynamic", factor=2.0), **TIED, "hidden_act": "gelu", "rms_norm_eps": 0.1, **ONE_LAYER}),
    ("llama", "YaRN with an attention factor", {**rope("yarn", **YARN, attention_factor=0.8, beta_fast=4.0, truncate=False), **ONE_LAYER}),
    ("mistral", "window, linear RoPE, head size", {**rope("linear", factor=3.0), "sliding_window": 5, "head_dim": 32, **ONE_LAYER}),
    ("ministral", "window by layer, YaRN with mscale", {**WINDOW, "head_dim": 16, **rope("yarn", **YARN, mscale=2.0, mscale_all_dim=0.5)}),
    ("qwen2", "window in later layers, tied, head size", {**LATE_WINDOW, **TIED, "head_dim": 8}),
    ("qwen3", "YaRN, biases, window", {**rope("yarn", **YARN), **BIASES, **LATE_WINDOW, "head_dim": 32}),
    ("smollm3", "layers without RoPE, YaRN, window", {**rope("yarn", **YARN), **LATE_WINDOW, "no_rope_layer_interval": 2}),
    ("granite", "multipliers, biases, untied", {**BIASES, "mlp_bias": True, "embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1, "logits_scaling": 2.0, "rms_norm_eps": 0.01}),
    ("phi3", "LongRoPE on part of a head, tied", {**rope("longrope", **FACTORS), "original_max_position_embeddings": 32, **TIED, **ONE_LAYER}),
    ("phi3", "window, untied", {"sliding_window": 5, **ONE_LAYER}),
    ("gemma2", "soft caps, window, biases, untied", {**GEMMA, **BIASES, **UNTIED, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("gemma3_text", "RoPE by layer type, soft caps", {**GEMMA, "rope_parameters": GEMMA3_ROPE, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("gemma3", "with vision", wrapped({**GEMMA, "final_logit_softcapping": 3.0}, {**VISION, "image_size": 28, "patch_size": 14}, mm_tokens_per_image=4)),
    ("gemma4_text", "keys as values, untied", {**GEMMA4, **UNTIED, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}),
    ("gemma4", "proportional RoPE, per-layer embeddings, shared keys", wrapped({**GEMMA4, "num_hidden_layers": 3, "layer_types": [*WINDOW["layer_types"], "full_attention"], "num_kv_shared_layers": 1, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 384}, None)),
    ("gpt_oss", "experts, sinks, YaRN, window", {**WINDOW, "head_dim": 16, "num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 1.0, "swiglu_alpha": 1.5}),
    ("lfm2", "convolution, rounded MLP width", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 48}),
    ("muse_glimmer", "with vision, window, layers without RoPE", wrapped({**WINDOW, "head_dim": 16}, VISION, out_hidden_size=64, projector_hidden_size=16)),
    ("qwen3_5_text", "DeltaNet, YaRN on part of a head, biases", {**HYBRID, **BIASES, **rope("yarn", **YARN, mrope_section=[2, 1, 1])}),
    ("qwen3_5", "with vision, tied", wrapped({**HYBRID, **TIED}, QWEN_VISION, **TIED)),
    ("qwen3_5_moe_text", "experts", {**HYBRID, **EXPERTS}),
    ("qwen3_5_moe", "with vision, experts", wrapped({**HYBRID, **EXPERTS}, QWEN_VISION)),
    ("qwen3_next", "DeltaNet, experts and a dense layer, linear RoPE", {**HYBRID, **EXPERTS, "mlp_only_layers": [1], **rope("linear", factor=2.0)}),
]  # fmt: skip


def save_all(root):
    import torch
    import transformers

    for number, (model_type, _, keys) in enumerate(MODELS):
        torch.manual_seed(number)
        is_wrapped, folder = "text_config" in keys, root / str(number)
        auto = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
        keys = json.loads(json.dumps(keys if is_wrapped else SIZES | keys))
        model = auto.from_config(transformers.AutoConfig.for_model(model_type, **keys))
        # As transformers makes them, biases are zero, norms are neutral and attention is flat, which hides mistakes.
        for name, tensor in model.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(std=0.5 if "conv1d" in name or "conv.conv" in name else 0.125)
            elif tensor.is_floating_point():
                tensor.add_(0.3 * torch.randn_like(tensor))
        model.save_pretrained(folder, max_shard_size="200KB")
        # Only the eager kernel caps attention scores.
        saved = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        with torch.no_grad():
            (folder / "logits.txt").write_text(json.dumps(saved(torch.tensor(TOKENS)).logits.tolist()))


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
