"""Converting a Hugging Face model, from the hub or a folder, with lalamo's importer."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, cast

import cattrs
import jax
import numpy as np
from jaxtyping import Array
from lalamo import FileSpec, LanguageModel, LanguageModelSpec
from lalamo.model import Model
from lalamo.model_import.common import import_model
from lalamo.model_import.model_configs import ForeignLMConfig
from lalamo.model_import.model_configs.huggingface.llamba import HFLlambaConfig
from lalamo.model_import.origins import HuggingFaceOrigin, LocalOrigin
from lalamo.model_registry import ModelRegistry
from lalamo.modules import Decoder, DecoderConfig
from lalamo.utils.sharding import ShardingConfig

from launcher.lane import LaneError

from ..inputs.architecture import Architecture
from ..inputs.checkpoints import check_tensors, listed, read_tensors, weight_files
from ..inputs.models import read_config
from ..inputs.suitability import architecture_of
from ..inputs.tensors import EMBEDDINGS, HEAD
from ..tokens.importing import with_tokenizer
from .decoder_config import to_decoder_config
from .lazy import LazyArray, defer
from .storage import read_small_arrays
from .tensor_files import open_tensors
from .weights import load_weights

_COMPARED_PARTS = 256


@dataclass(frozen=True)
class _SnapshotOrigin(LocalOrigin):
    """A downloaded repository. An entry in lalamo's registry may take some files from another repository."""

    def resolve_file(self, file_spec: FileSpec, progress_callback: object = None) -> Path:
        if file_spec.repo is not None and file_spec.filename != "config.json":
            return HuggingFaceOrigin(file_spec.repo).resolve_file(file_spec)
        return super().resolve_file(replace(file_spec, repo=None))


@dataclass(frozen=True)
class _Reader(ForeignLMConfig):
    """Takes the place of lalamo's class that reads a config.json. It leaves the model's matrices on disk."""

    decoder_config: Callable[[Mapping[str, str]], DecoderConfig]
    # Fills the decoder of an empty model from the checkpoint's tensors.
    fill: Callable[[LanguageModel, Mapping[str, Array]], Decoder]
    tensors: dict[str, LazyArray]
    stops: list[int]

    def from_json(self, json_path: Path | str) -> Self:  # type: ignore[override]
        return self

    @property
    def eos_token_ids(self) -> list[int]:
        return self.stops

    def to_decoder_config(self, metadata_dict: Mapping[str, str]) -> DecoderConfig:
        return self.decoder_config(metadata_dict)

    def _load_weights(self, model: Model, weights_dict: Mapping[str, Array], **_: object) -> Model:  # type: ignore[type-arg]
        empty = cast(LanguageModel, model)
        return replace(empty, decoder=read_small_arrays(defer(jax.jit(partial(self.fill, empty)), self.tensors)))


def convert(folder: Path, repo: str | None, sharding: ShardingConfig) -> LanguageModel:
    """Imports the model in `folder`. `repo` is its hub id, if it came from the hub."""
    weights = tuple(weight_files(folder))
    if not weights:
        raise LaneError(f"{repo or folder} has no .safetensors weights. Save it again with safe serialization.")
    if strays := {path.name for path in folder.glob("*.safetensors")} - set(weights):
        print(f"note: {listed(strays)} is not read, since the checkpoint is {listed(weights)}.", file=sys.stderr)
    model = architecture_of(folder)
    tensors = {name: tensor for file in weights for name, tensor in open_tensors(folder / file)[0].items()}
    # lalamo only calls `from_json` on this, which a `_Reader` has as an instance.
    reader = cast(
        type[ForeignLMConfig], _checked_reader(folder, model, tensors) if model else _llamba_reader(folder, tensors)
    )
    origin = _SnapshotOrigin(str(folder), weights)
    # The registry knows how a model's answers are laid out. What the model computes is for its own config to say.
    if isinstance(registered := ModelRegistry.build().repo_to_model.get(repo or ""), LanguageModelSpec):
        spec = replace(registered, origin=origin, config_type=reader)
    else:
        name = repo or folder.name
        spec = LanguageModelSpec(vendor="", family="", name=name, size="", origin=origin, config_type=reader)
    with with_tokenizer(spec, folder) as spec:
        return cast(LanguageModel, import_model(spec, sharding_config=sharding).model)


def decoder_config(folder: Path) -> DecoderConfig:
    """The config of the decoder that `convert` would give, read from config.json alone."""
    model = architecture_of(folder)
    return to_decoder_config(model) if model else _llamba_config(folder).to_decoder_config({})


def _llamba_config(folder: Path) -> HFLlambaConfig:
    try:
        return HFLlambaConfig.from_json(folder / "config.json")
    except cattrs.BaseValidationError as error:
        problems = "; ".join(cattrs.transform_error(error, path="config"))
        raise LaneError(
            f"lalamo cannot read {folder / 'config.json'}: {problems}. Add or correct those keys."
        ) from None


def _llamba_reader(folder: Path, tensors: dict[str, LazyArray]) -> _Reader:
    config = _llamba_config(folder)

    def fill(empty: LanguageModel, stored: Mapping[str, Array]) -> Decoder:
        return cast(LanguageModel, config._load_weights(empty, stored)).decoder

    return _Reader(config.to_decoder_config, fill, tensors, config.eos_token_ids)


def _are_equal(table: LazyArray, other: LazyArray) -> bool:
    """Compares a few rows at a time, so that only the two tables take memory."""
    return all(map(np.array_equal, *(np.array_split(np.asarray(each), _COMPARED_PARTS) for each in (table, other))))


def _checked_reader(folder: Path, model: Architecture, tensors: dict[str, LazyArray]) -> _Reader:
    names, unused = check_tensors(model, read_tensors(folder), folder)
    for why, left_out in unused.items():
        print(f"note: the tensors {listed(left_out)} are left out, because {why}.", file=sys.stderr)
    if model.tied and HEAD in names:
        if _are_equal(tensors[names[HEAD]], tensors[names[EMBEDDINGS]]):
            del names[HEAD]
        else:
            print(
                f"note: {HEAD} is not the embedding table, so `tie_word_embeddings` is overruled, as in transformers.",
                file=sys.stderr,
            )
            model = replace(model, tied=False)
    config = read_config(folder)
    stops = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    return _Reader(
        lambda _: to_decoder_config(model),
        lambda empty, stored: load_weights(empty.decoder, model, stored),
        {name: tensors[stored_name] for name, stored_name in names.items()},
        [stops] if isinstance(stops, int) else stops or [],
    )
