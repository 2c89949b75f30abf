"""A GGUF file for llama.cpp, written a tensor at a time with the `gguf` package."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from launcher.lane import LaneError, phase

from ..targets import gguf_type
from .description import Description
from .gguf_blocks import encode
from .gguf_tokenizer import read_vocabulary
from .shipment import QuantizedTensor, Shipment, Tensor

FILE = "model.gguf"

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,
}
# llama.cpp knows Gemma 3 27B by its number of layers.
_GEMMA_27B_LAYERS = 62


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    # Gives the values, or for a quantized type the bytes of each row.
    read: Callable[[], np.ndarray]


def write(shipment: Shipment, folder: Path) -> None:
    entries, architecture = list(_entries(shipment)), _ARCHITECTURES[shipment.description.family]
    with closing(GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        _add_general(writer, shipment, entries)
        _add_architecture(writer, shipment.description, shipment.longest)
        _add_tokenizer(writer, shipment)
        for name, shape, type, _ in entries:
            weights, size = gguf.GGML_QUANT_SIZES[type]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // weights * size, type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in entries:
            data = entry.read()
            with phase("disk"):
                writer.write_tensor_data(data)


def _entries(shipment: Shipment) -> Iterator[_Entry]:
    model = shipment.description
    names = gguf.get_tensor_name_map(_ARCHITECTURES[model.family], len(model.slides))
    for source, tensor in shipment.tensors.items():
        name = str(names.get_name(source, try_suffixes=(".weight", ".bias")))
        if isinstance(tensor, QuantizedTensor):
            type = GGMLQuantizationType[str(gguf_type(tensor.format)).upper()]
        else:
            # Not BF16, with which llama.cpp would round the activations to bfloat16 too.
            is_half = tensor.ndim == 2 and tensor.dtype != np.float32
            type = GGMLQuantizationType.F16 if is_half else GGMLQuantizationType.F32
        yield _Entry(name, tensor.shape, type, partial(_read, model, name, tensor, type))
    if model.rope.scaling.get("rope_type") == "llama3":
        yield _Entry("rope_freqs.weight", (model.head_size // 2,), GGMLQuantizationType.F32, partial(_slowdowns, model))


def _read(model: Description, name: str, tensor: Tensor, type: GGMLQuantizationType) -> np.ndarray:
    if isinstance(tensor, QuantizedTensor):
        kind = gguf_type(tensor.format)
        assert kind is not None
        data = np.concatenate([encode(band, kind) for band in tensor.bands()])
    else:
        with np.errstate(over="ignore"):
            dtype = np.float16 if type == GGMLQuantizationType.F16 else np.float32
            data = np.concatenate([part.astype(dtype) for part in tensor.parts()])
        if not np.isfinite(data).all():
            raise LaneError(f"{name} has values that are not finite in {type.name}. Check the model.", key="model")
    kind_of_tensor = name.split(".")[-2]
    if _ARCHITECTURES[model.family] == gguf.MODEL_ARCH.LLAMA and kind_of_tensor in ("attn_q", "attn_k"):
        # transformers rotates each row with the one half a head further on, and here llama.cpp rotates neighbours.
        return data.reshape(-1, 2, model.head_size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    if model.family == "gemma3" and kind_of_tensor.endswith("norm"):
        data += 1
        if kind_of_tensor == "attn_q_norm":
            # llama.cpp reads no scale for Gemma's attention scores, so the queries make up for the one it assumes.
            assumed = model.width // model.heads if len(model.slides) == _GEMMA_27B_LAYERS else model.head_size
            data *= model.attention_scale * math.sqrt(assumed)
    return data


def _slowdowns(model: Description) -> np.ndarray:
    """Llama 3's scaling, as the number by which each frequency is divided."""
    scaling, frequencies = (
        model.rope.scaling,
        model.rope.base ** -np.linspace(0, 1, model.head_size // 2, endpoint=False),
    )
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    speeds = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (1 / scaling["factor"], 1))
    return np.asarray(1 / speeds, np.float32)


def _add_general(writer: GGUFWriter, shipment: Shipment, entries: list[_Entry]) -> None:
    base, weights = shipment.base, Counter[str]()
    for entry in entries:
        weights[entry.type.name] += math.prod(entry.shape) * entry.name.startswith("blk.")
    # This is only a label. Those of the K types end in a size, of which S is the one with the fewest other types.
    ((usual, _),) = weights.most_common(1)
    labels = gguf.LlamaFileType.__members__
    writer.add_file_type(
        next(labels[each] for each in (f"MOSTLY_{usual}", f"MOSTLY_{usual}_S", "ALL_F32") if each in labels)
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_type("model")
    if base.repo:
        writer.add_name(base.repo.partition("/")[2])
        writer.add_base_model_count(1)
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{base.repo}")
    for key, text in base.license.items():
        writer.add_string(f"general.{key.replace('_', '.')}", text)
    for name, value in shipment.sampling.items():
        key = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}.get(name, name)
        getattr(writer, f"add_sampling_{key}")(value)


def _add_architecture(writer: GGUFWriter, model: Description, longest: int | None) -> None:
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(longest or model.longest)
    writer.add_block_count(len(model.slides))
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.mlp_width)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.groups)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(model.epsilon)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rope.base)
    scaling = model.rope.scaling
    if scaling.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
    if scaling.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(scaling["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(scaling["beta_slow"])
    if model.family == "gemma3" and model.window and model.window_period:
        writer.add_sliding_window(model.window)
        writer.add_sliding_window_pattern(model.window_period)
        writer.add_rope_freq_base_swa(model.sliding_rope.base)
    if model.logit_cap:
        writer.add_final_logit_softcapping(model.logit_cap)


def _add_tokenizer(writer: GGUFWriter, shipment: Shipment) -> None:
    tokenizer, template = shipment.model.token_codec.tokenizer, shipment.template
    vocabulary = read_vocabulary(tokenizer.to_str(), shipment.description.vocabulary)
    if count := vocabulary.unlisted_merges:
        shipment.warn(
            f"llama.cpp splits some words differently: it joins {count} pairs that `merges` lacks in tokenizer.json."
        )
    writer.add_tokenizer_model("gpt2" if vocabulary.splitter else "llama")
    writer.add_tokenizer_pre(vocabulary.splitter or "default")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in vocabulary.kinds])
    writer.add_token_merges(vocabulary.merges)
    writer.add_token_scores(vocabulary.scores)
    writer.add_add_space_prefix(vocabulary.adds_space)

    ids = {name.removesuffix("_token"): tokenizer.token_to_id(text) for name, text in template.special_tokens.items()}
    # The tokens that are added around any text.
    around = tokenizer.encode("a")
    adds_bos, adds_eos = bool(around.special_tokens_mask[0]), bool(around.special_tokens_mask[-1])
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(adds_eos)
    ids |= {"bos": around.ids[0]} if adds_bos else {}
    stops = dict.fromkeys(
        stop for stop in (ids.get("eos"), template.end_of_turn(tokenizer), *shipment.stop_ids) if stop is not None
    )
    ids |= dict(zip(("eos", "eot", "eom"), stops, strict=False))
    if left_out := list(stops)[3:]:
        texts = ", ".join(str(tokenizer.id_to_token(stop)) for stop in left_out)
        shipment.warn(f"a GGUF holds three stop tokens. Give llama.cpp the others as stop words: {texts}.")
    for name in ("bos", "eos", "eot", "eom", "unk", "pad"):
        if (token := ids.get(name)) is not None and token < len(vocabulary.tokens):
            getattr(writer, f"add_{name}_token_id")(token)
    if not template.is_plain:
        writer.add_chat_template([{"name": name, "template": source} for name, source in template.sources.items()])
