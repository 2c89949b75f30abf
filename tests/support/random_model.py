"""A Llama with random weights, as a Hugging Face folder, and made-up text for it."""

import json
import random

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = "{% for m in messages %}<|start|>{{ m['content'] }}<|end|>{% endfor %}<|start|>"
TINY = {"vocabulary": 384, "hidden": 64, "mlp": 128, "layers": 2, "heads": 4, "groups": 2}
SMOLLM2_135M = {"vocabulary": 49152, "hidden": 576, "mlp": 1536, "layers": 30, "heads": 9, "groups": 3}
LLAMA_1B = {"vocabulary": 128256, "hidden": 2048, "mlp": 8192, "layers": 16, "heads": 32, "groups": 8}
LLAMA_3B = {"vocabulary": 128256, "hidden": 3072, "mlp": 8192, "layers": 28, "heads": 24, "groups": 8}
LLAMA_8B = {"vocabulary": 128256, "hidden": 4096, "mlp": 14336, "layers": 32, "heads": 32, "groups": 8, "tied": False}

_WORDS = "the a river town old green walks finds under near stone light bird sings and then slowly over ten red"


def made_up_text(seed, words):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def write_config(folder, *, vocabulary, hidden, mlp, layers, heads, groups, tied=True):
    folder.mkdir(parents=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "transformers_version": "4.50.0",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "tie_word_embeddings": tied,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "max_position_embeddings": 2048,
        "pretraining_tp": 1,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 10000.0,
        "use_cache": True,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_random_model(folder, *, vocabulary, hidden, mlp, layers, heads, groups, tied=True):
    write_config(
        folder, vocabulary=vocabulary, hidden=hidden, mlp=mlp, layers=layers, heads=heads, groups=groups, tied=tied
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([made_up_text(0, 1000)], trainer)
    tokenizer.add_tokens([f"<{index}>" for index in range(tokenizer.get_vocab_size(), vocabulary)])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))

    generator = np.random.default_rng(0)

    def matrix(rows, columns):
        return generator.standard_normal((rows, columns), np.float32) / np.sqrt(columns)

    def gains():
        # Uneven channels, as trained models have. With even ones the Fisher matrix holds little for YAQA to use.
        return np.exp(0.5 * generator.standard_normal(hidden))

    weights = {"model.embed_tokens.weight": matrix(vocabulary, hidden), "model.norm.weight": gains()}
    if not tied:
        weights["lm_head.weight"] = matrix(vocabulary, hidden)
    key_width = hidden // heads * groups
    for layer in range(layers):
        for name, value in {
            "input_layernorm": gains() / 2,
            "post_attention_layernorm": gains(),
            "self_attn.q_proj": matrix(hidden, hidden),
            "self_attn.k_proj": matrix(key_width, hidden),
            "self_attn.v_proj": matrix(key_width, hidden),
            "self_attn.o_proj": matrix(hidden, hidden),
            "mlp.gate_proj": matrix(mlp, hidden),
            "mlp.up_proj": matrix(mlp, hidden),
            "mlp.down_proj": matrix(hidden, mlp),
        }.items():
            weights[f"model.layers.{layer}.{name}.weight"] = value
    save_file({name: value.astype(ml_dtypes.bfloat16) for name, value in weights.items()}, folder / "model.safetensors")
    return folder
