"""A Llama with random weights, as a Hugging Face folder, and made-up text for it."""

import json
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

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
LLAMA_70B = {"vocabulary": 128256, "hidden": 8192, "mlp": 28672, "layers": 80, "heads": 64, "groups": 8, "tied": False}
GPT_OSS_20B = {
    "vocabulary": 201088, "hidden": 2880, "mlp": 2880, "layers": 24, "heads": 64, "groups": 8, "experts": 32, "active": 4,
}  # fmt: skip

_WORDS = "the a river town old green walks finds under near stone light bird sings and then slowly over ten red"
# As on the hub.
_SHARD_BYTES = 5 * 10**9
_PIECE_VALUES = 2**22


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


def write_gpt_oss_config(folder, *, experts, active, **sizes):
    file = write_config(folder, **sizes, tied=False) / "config.json"
    config = json.loads(file.read_text()) | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": experts,
        "num_experts_per_tok": active,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
    }
    file.write_text(json.dumps(config))
    return folder


def write_tokenizer(folder, vocabulary, text=None):
    """Byte-level BPE, trained on `text` or on made-up words, and filled up to `vocabulary` with unused tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([made_up_text(0, 1000)] if text is None else text.splitlines(True), trainer)
    tokenizer.add_tokens([f"<{index}>" for index in range(tokenizer.get_vocab_size(), vocabulary)])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def tensor_shapes(*, vocabulary, hidden, mlp, layers, heads, groups, tied=True):
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not tied:
        shapes["lm_head.weight"] = (vocabulary, hidden)
    key_width = hidden // heads * groups
    of_layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_width, hidden),
        "self_attn.v_proj": (key_width, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    return shapes | {
        f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in of_layer.items()
    }


def gpt_oss_tensor_shapes(*, vocabulary, hidden, mlp, layers, heads, groups, experts, active):
    shapes = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, hidden))
    shapes["model.norm.weight"] = (hidden,)
    of_layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.sinks": (heads,),
        "mlp.experts.gate_up_proj": (experts, hidden, 2 * mlp),
        "mlp.experts.gate_up_proj_bias": (experts, 2 * mlp),
        "mlp.experts.down_proj": (experts, mlp, hidden),
        "mlp.experts.down_proj_bias": (experts, hidden),
    }
    for name, shape in {
        "self_attn.q_proj": (64 * heads, hidden),
        "self_attn.k_proj": (64 * groups, hidden),
        "self_attn.v_proj": (64 * groups, hidden),
        "self_attn.o_proj": (hidden, 64 * heads),
        "mlp.router": (experts, hidden),
    }.items():
        of_layer |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes | {
        f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in of_layer.items()
    }


def _gains(generator, name, width):
    # Uneven channels, as trained models have. With even ones the Fisher matrix holds little for YAQA to use.
    return np.exp(0.5 * generator.standard_normal(width)) / (2 if "input_layernorm" in name else 1)


def write_random_model(folder, **sizes):
    write_tokenizer(write_config(folder, **sizes), sizes["vocabulary"])
    generator = np.random.default_rng(0)

    def tensor(name, shape):
        if len(shape) == 1:
            return _gains(generator, name, shape[0])
        return generator.standard_normal(shape, np.float32) / np.sqrt(shape[1])

    weights = {name: tensor(name, shape).astype(ml_dtypes.bfloat16) for name, shape in tensor_shapes(**sizes).items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def write_large_model(folder, shard_bytes=_SHARD_BYTES, **sizes):
    """As `write_random_model`, with other random numbers. Each core makes and writes a few MiB at a time.

    With `experts` among the sizes, the model is a GPT-OSS.
    """
    (write_gpt_oss_config if "experts" in sizes else write_config)(folder, **sizes)
    shards, used = [{}], 0
    for name, shape in (gpt_oss_tensor_shapes if "experts" in sizes else tensor_shapes)(**sizes).items():
        if used and used + 2 * math.prod(shape) > shard_bytes:
            shards, used = [*shards, {}], 0
        span = [used, used := used + 2 * math.prod(shape)]
        shards[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    pieces, file_of, total = [], {}, 0
    for number, tensors in enumerate(shards, start=1):
        path = folder / (f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors")
        header = json.dumps({"__metadata__": {"format": "pt"}} | tensors).encode()
        header += b" " * (-len(header) % 8)
        data_start = path.write_bytes(len(header).to_bytes(8, "little") + header)
        for name, entry in tensors.items():
            shape, start, file_of[name] = entry["shape"], data_start + entry["data_offsets"][0], path.name
            count = math.prod(shape)
            total += 2 * count
            for first in range(0, count, _PIECE_VALUES):
                pieces.append((path, start + 2 * first, name, shape, min(_PIECE_VALUES, count - first)))
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tasks = [pool.submit(write_tokenizer, folder, sizes["vocabulary"])]
        tasks += [pool.submit(_write_piece, seed, *piece) for seed, piece in enumerate(pieces)]
    for task in tasks:
        task.result()
    return folder


def _write_piece(seed, path, offset, name, shape, count):
    generator = np.random.default_rng(seed)
    if len(shape) == 1:
        values = _gains(generator, name, count).astype(np.float32)
    else:
        values = generator.standard_normal(count, np.float32)
        values *= shape[1] ** -0.5
    with path.open("r+b") as file:
        file.seek(offset)
        # The upper half of a float32 is a bfloat16.
        file.write(values.view(np.uint16)[1::2].copy())
