"""What a checkpoint holds, read from the headers of its safetensors files, and whether that is what its config says."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from launcher.lane import LaneError

from .architecture import Architecture, Attention
from .tensors import EMBEDDINGS, HEAD, needed_tensors

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
USE_UNQUANTIZED = "Give the unquantized model that it was made from."

_FLOATS = ("BF16", "F16", "F32")
# Wrappers put the text model under different prefixes, and a model that was saved without its head has none.
_TEXT_MODEL = re.compile(
    r"(?:model\.|language_model\.)*((?:layers|norm|embedding_norm|lm_head)\..*|(?:embed_tokens|per_layer_).*)"
)
# Tensors that play no part in the logits of text, in transformers either.
_UNUSED = {
    r"(model\.)?(visual|vision_\w+|embed_vision|multi_modal_projector)\..*": "they are for images",
    r"(model\.)?(audio_\w+|embed_audio)\..*": "they are for audio",
    r"(model\.)?mtp\..*": "they are for multi-token prediction",
    r".*\.rotary_emb\.inv_freq": "the rotary frequencies are computed from the config",
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Contents(NamedTuple):
    # The checkpoint's name for each tensor that is used, by the name that `needed_tensors` gives it.
    names: dict[str, str]
    # The other tensors, by the reason that they are not used.
    unused: dict[str, list[str]]


def weight_files(folder: Path) -> list[str]:
    """The files that transformers would read. A folder with neither of its usual names gives all its safetensors."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    chosen = named or next((name for name in (SINGLE_FILE, INDEX_FILE) if (folder / name).exists()), None)
    if chosen is None:
        return sorted(path.name for path in folder.glob("*.safetensors"))
    if not chosen.endswith(".json"):
        return [chosen]
    try:
        return sorted(set(json.loads((folder / chosen).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaneError(
            f"{folder / chosen} is damaged: it has no readable `weight_map` ({error}). Restore it."
        ) from None


def read_header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata. The safetensors library would import numpy, which slows every plan."""
    if not path.is_file():
        raise LaneError(f"there is no {path}. Restore it, or run the step that made it again.")
    try:
        with path.open("rb") as file:
            size, length = int.from_bytes(file.read(8), "little"), path.stat().st_size
            header = json.loads(file.read(size) if size < length else b"")
        metadata = header.pop("__metadata__", None) or {}
        if (expected := 8 + size + max((entry["data_offsets"][1] for entry in header.values()), default=0)) != length:
            raise ValueError(f"it has {length} bytes, and its header says {expected}")
        return {name: Tensor(entry["dtype"], tuple(entry["shape"])) for name, entry in header.items()}, metadata
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LaneError(
            f"{path} is cut short or damaged ({error}). Restore it, or run the step that made it again."
        ) from None


def read_tensors(folder: Path) -> dict[str, Tensor]:
    if (folder / "adapter_config.json").exists():
        raise LaneError(f"{folder} has an adapter_config.json. Merge the adapter into the weights, or move it away.")
    tensors: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    for file in weight_files(folder):
        found, _ = read_header(folder / file)
        if twice := sorted(found.keys() & files.keys()):
            raise LaneError(f"{folder} has {twice[0]} in both {files[twice[0]]} and {file}. Remove the stale file.")
        tensors |= found
        files |= dict.fromkeys(found, file)
    return tensors


def check_tensors(model: Architecture, tensors: Mapping[str, Tensor], source: object) -> Contents:
    """Refuses a checkpoint that lacks a tensor, or has one of the wrong shape or that nothing accounts for."""
    names: dict[str, str] = {}
    unused: dict[str, list[str]] = {}
    for stored, tensor in tensors.items():
        name = _plain_name(stored)
        if why := _why_unused(model, name):
            unused.setdefault(why, []).append(stored)
        elif tensor.dtype == "F64":
            raise LaneError(f"{source} has {stored} in float64. Save the model in float32 or bfloat16.")
        elif tensor.dtype not in _FLOATS:
            raise LaneError(f"{source} is already quantized: {stored} has the type {tensor.dtype}. {USE_UNQUANTIZED}")
        elif names.setdefault(name, stored) != stored:
            raise LaneError(f"{source} has one tensor twice, as {names[name]} and {stored}. Remove the stale one.")
    needed = needed_tensors(model, names)
    if model.tied and EMBEDDINGS not in names and HEAD in names:
        names[EMBEDDINGS] = names.pop(HEAD)
    if model.tied and HEAD not in names:
        del needed[HEAD]
    if missing := needed.keys() - names.keys():
        raise _mismatch(source, f"lacks {listed(missing)}", missing)
    if extra := [stored for name, stored in names.items() if name not in needed]:
        raise _mismatch(source, f"has {listed(extra)}, which the model would not use", extra)
    for name, shape in needed.items():
        if (found := tensors[names[name]].shape) != shape:
            raise LaneError(
                f"{source} has {names[name]} with the shape {found}, and its config.json gives {shape}. "
                f"Check {_keys_for_shape(name)} there."
            )
    return Contents(names, unused)


def listed(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _plain_name(stored: str) -> str:
    match = _TEXT_MODEL.fullmatch(stored)
    return stored if match is None else match[1] if match[1].startswith("lm_head.") else f"model.{match[1]}"


def _why_unused(model: Architecture, name: str) -> str | None:
    if match := re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", name):
        mixer = model.layers[int(match[1])].mixer if int(match[1]) < len(model.layers) else None
        if isinstance(mixer, Attention) and mixer.shares_from is not None:
            return "their layers reuse the keys and values of earlier ones"
    return next((why for pattern, why in _UNUSED.items() if re.fullmatch(pattern, name)), None)


def _mismatch(source: object, problem: str, names: Collection[str]) -> LaneError:
    if set(names) == {HEAD}:
        keys = "`tie_word_embeddings`"
    elif all(name.endswith(".bias") for name in names):
        keys = "`attention_bias`, `mlp_bias` and `model_type`"
    else:
        keys = "`model_type`, `num_hidden_layers` and `layer_types`"
    return LaneError(f"the checkpoint of {source} {problem}. Check {keys} in its config.json, or save the model again.")


def _keys_for_shape(name: str) -> str:
    if "embed_tokens" in name or name == HEAD:
        return "`vocab_size` and `hidden_size`"
    if ".self_attn." in name:
        return "`num_attention_heads`, `num_key_value_heads`, `head_dim` and `hidden_size`"
    return "`intermediate_size`, `hidden_size` and the other sizes"
