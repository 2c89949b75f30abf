"""A Hugging Face folder. As a format of its own it holds the dequantized weights, in float32, where they are exact."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..inputs.checkpoints import SINGLE_FILE
from ..model.lazy import LazyArray
from ..model.tensor_files import write_tensors
from ..quant.grid import Rounded
from .shipment import QuantizedTensor, Shipment

# Gives the tensors that a format stores for a matrix, by the last part of their names.
type Encoder = Callable[[QuantizedTensor, np.dtype], dict[str, LazyArray]]

# As on the hub.
_SHARD_BYTES = 5 * 10**9
_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "gemma3": "Gemma3"}


def write(shipment: Shipment, folder: Path) -> None:
    write_folder(shipment, folder, np.dtype(np.float32))


def write_folder(
    shipment: Shipment, folder: Path, dtype: np.dtype, encode: Encoder | None = None, **more_config: object
) -> None:
    """Every float in the folder has `dtype`, since engines compute in the dtype that they load."""
    tensors: dict[str, LazyArray] = {}
    for name, tensor in shipment.tensors.items():
        if isinstance(tensor, QuantizedTensor):
            assert encode is not None
            tensors |= {name.removesuffix("weight") + part: array for part, array in encode(tensor, dtype).items()}
        else:
            tensors[name] = _in_dtype(tensor, dtype)
    vectors = (np.asarray(tensor) for tensor in shipment.tensors.values() if len(tensor.shape) == 1)
    if rounded := sum(not np.array_equal(vector, vector.astype(dtype)) for vector in vectors):
        print(f"note: {rounded} norms and biases are rounded to {dtype.name}, the dtype that the model runs in.")
    _write_shards(folder, tensors)
    _write_json(
        folder / "config.json", _config(shipment) | {"dtype": dtype.name, "torch_dtype": dtype.name} | more_config
    )
    _write_tokenizer(shipment, folder)


def by_group(tensor: QuantizedTensor, dtype: np.dtype, of_band: Callable[[Rounded], Any]) -> LazyArray:
    """A tensor with one float for each group of a matrix."""
    shape = tensor.shape[0], tensor.shape[1] // tensor.format.group_size
    return LazyArray(shape, dtype, lambda: (of_band(band).astype(dtype) for band in tensor.bands()))


def quantized_modules(shipment: Shipment) -> Iterator[tuple[str, QuantizedTensor]]:
    for name, tensor in shipment.tensors.items():
        if isinstance(tensor, QuantizedTensor):
            yield name.removesuffix(".weight"), tensor


def _in_dtype(tensor: LazyArray, dtype: np.dtype) -> LazyArray:
    return LazyArray(tensor.shape, dtype, lambda: (part.astype(dtype, copy=False) for part in tensor.parts()))


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_shards(folder: Path, tensors: Mapping[str, LazyArray]) -> None:
    shards: list[dict[str, LazyArray]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if used and used + tensor.nbytes > _SHARD_BYTES:
            shards, used = [*shards, {}], 0
        shards[-1][name], used = tensor, used + tensor.nbytes
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE_FILE
        write_tensors(folder / file, shard, {"format": "pt"})
        file_of |= dict.fromkeys(shard, file)
    if shards[1:]:
        total = sum(tensor.nbytes for tensor in tensors.values())
        _write_json(folder / f"{SINGLE_FILE}.index.json", {"metadata": {"total_size": total}, "weight_map": file_of})


def _config(shipment: Shipment) -> dict[str, object]:
    """In the spelling of transformers 4, which version 5, vLLM and mlx-lm all read."""
    model = shipment.description
    layer_types = ["sliding_attention" if slides else "full_attention" for slides in model.slides]
    window = {"sliding_window": model.window, "layer_types": layer_types}
    qwen_window = window | {"use_sliding_window": bool(model.window), "max_window_layers": model.slides.count(False)}
    biases = {"attention_bias": model.input_biases}
    of_family: dict[str, Mapping[str, object]] = {
        "llama": biases | {"mlp_bias": model.mlp_biases},
        "mistral": {"sliding_window": model.window},
        "qwen2": qwen_window,
        "qwen3": qwen_window | biases,
        "gemma3": {
            **window,
            **biases,
            "model_type": "gemma3_text",
            "sliding_window": model.window or model.longest,
            "sliding_window_pattern": model.window_period or len(model.slides),
            "rope_local_base_freq": model.sliding_rope.base,
            "query_pre_attn_scalar": round(model.attention_scale**-2),
            "final_logit_softcapping": model.logit_cap,
        },
    }
    return {
        "architectures": [f"{_CLASSES[model.family]}ForCausalLM"],
        "model_type": model.family,
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "intermediate_size": model.mlp_width,
        "num_hidden_layers": len(model.slides),
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.groups,
        "head_dim": model.head_size,
        "hidden_activation" if model.family == "gemma3" else "hidden_act": model.activation,
        "rms_norm_eps": model.epsilon,
        "tie_word_embeddings": model.tied,
        "max_position_embeddings": shipment.longest or model.longest,
        "rope_theta": model.rope.base,
        "rope_scaling": model.rope.scaling or None,
        **of_family[model.family],
        **_token_ids(shipment),
    }


def _token_ids(shipment: Shipment) -> dict[str, object]:
    tokenizer, named = shipment.model.token_codec.tokenizer, shipment.template.special_tokens
    ids = {f"{name}_id": named.get(name) and tokenizer.token_to_id(named[name]) for name in ("bos_token", "pad_token")}
    return ids | {"eos_token_id": shipment.stop_ids or None}


def _write_tokenizer(shipment: Shipment, folder: Path) -> None:
    shipment.model.token_codec.tokenizer.save(str(folder / "tokenizer.json"))
    template = shipment.template
    # This class takes tokenizer.json as it is. A family's own class would rebuild parts of it.
    config: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast", **template.special_tokens}
    config |= {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    if not template.is_plain:
        named = [{"name": name, "template": source} for name, source in template.sources.items()]
        config["chat_template"] = named if named[1:] else template.sources["default"]
    _write_json(folder / "tokenizer_config.json", config)
    sampling = shipment.sampling | ({"do_sample": True} if shipment.sampling.get("temperature", 1) else {})
    _write_json(folder / "generation_config.json", _token_ids(shipment) | (sampling if shipment.sampling else {}))
