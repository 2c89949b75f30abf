"""Converting a Hugging Face model, from the hub or a folder, with lalamo's importer."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args, get_type_hints

import cattrs
import huggingface_hub
from lalamo import FileSpec, LanguageModel, LanguageModelSpec
from lalamo.model_import.common import import_model
from lalamo.model_import.model_configs import ForeignLMConfig
from lalamo.model_import.origins import HuggingFaceOrigin, LocalOrigin
from lalamo.model_registry import ModelRegistry
from lalamo.modules import DecoderConfig
from lalamo.utils.sharding import ShardingConfig

from launcher.lane import LaneError

from ..inputs.models import read_config
from ..outputs.provenance import JsonObject
from ..tokens.importing import with_tokenizer

# A lalamo class that parses the config.json of one model family.
type _Reader = type[ForeignLMConfig]


@dataclass(frozen=True)
class _SnapshotOrigin(LocalOrigin):
    """A downloaded repository. An entry in lalamo's registry may take some files from another repository."""

    # The file to read as config.json.
    config: Path | None = None

    def resolve_file(self, file_spec: FileSpec, progress_callback: object = None) -> Path:
        if file_spec.repo is not None:
            return HuggingFaceOrigin(file_spec.repo).resolve_file(file_spec)
        if file_spec.filename == "config.json" and self.config is not None:
            return self.config
        return super().resolve_file(file_spec)


def download(pinned: str) -> Path:
    """The folder with the weights and tokenizer of `owner/name@commit`."""
    return _snapshot(pinned, ["*.json", "*.safetensors", "*.jinja", "*.txt"])


def download_config(pinned: str) -> Path:
    """The folder with the config.json of `owner/name@commit`. No weights are downloaded."""
    repo, _, commit = pinned.partition("@")
    cached = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=commit or None)
    return Path(cached).parent if isinstance(cached, str) else _snapshot(pinned, ["config.json"])


def _snapshot(pinned: str, patterns: list[str]) -> Path:
    repo, _, commit = pinned.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=commit or None, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"]
        )
    except OSError as error:
        raise LaneError(f"cannot download {repo}: {error}") from None
    return Path(folder)


def convert(folder: Path, repo: str | None, sharding: ShardingConfig) -> LanguageModel:
    """Imports the model in `folder`. `repo` is its hub id, if it came from the hub."""
    weights = tuple(sorted(path.name for path in folder.glob("*.safetensors")))
    if not weights:
        raise LaneError(f"{repo or folder} has no .safetensors weights. Save it again with safe serialization.")
    with _config_reader(folder, repo) as (registered, reader, config):
        origin = _SnapshotOrigin(str(folder), weights, config=config)
        if registered is not None:
            spec = replace(registered, origin=origin)
        else:
            name = repo or folder.name
            spec = LanguageModelSpec(vendor="", family="", name=name, size="", origin=origin, config_type=reader)
        with with_tokenizer(spec, folder) as spec:
            return cast(LanguageModel, import_model(spec, sharding_config=sharding).model)


def decoder_config(folder: Path, repo: str | None) -> DecoderConfig:
    """The config of the decoder that `convert` would give, read from config.json alone."""
    with _config_reader(folder, repo) as (_, reader, config):
        return reader.from_json(config).to_decoder_config({})


@contextmanager
def _config_reader(folder: Path, repo: str | None) -> Iterator[tuple[LanguageModelSpec | None, _Reader, Path]]:
    """Gives the model's entry in lalamo's registry, if any, the class that reads its config, and the file to read."""
    if isinstance(registered := ModelRegistry.build().repo_to_model.get(repo or ""), LanguageModelSpec):
        yield registered, registered.config_type, folder / "config.json"
        return
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(_with_older_keys(read_config(folder))))
        yield None, _find_reader(config, repo or str(folder)), config


def _with_older_keys(config: JsonObject) -> JsonObject:
    """Adds the config keys of transformers 4, which lalamo reads, where version 5 has renamed them."""
    older: JsonObject = {"torch_dtype": config["dtype"]} if "dtype" in config else {}
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        older["rope_theta"] = rope["rope_theta"]
        older["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return older | config


def _find_reader(config: Path, name: str) -> _Reader:
    """The first reader for this `model_type` that accepts the file. Those that lalamo uses most are tried first."""
    model_type = json.loads(config.read_text()).get("model_type")
    used = [spec.config_type for spec in ModelRegistry.build().models if isinstance(spec, LanguageModelSpec)]
    readers: dict[str, list[_Reader]] = {}
    for reader in sorted(dict.fromkeys(used), key=used.count, reverse=True):
        for known_type in get_args(get_type_hints(reader).get("model_type")):
            readers.setdefault(known_type, []).append(reader)
    if model_type not in readers:
        raise LaneError(f"{name} has model_type {model_type!r}. lalamo reads only {', '.join(sorted(readers))}.")
    problems = []
    for reader in readers[model_type]:
        try:
            reader.from_json(config)
        except cattrs.BaseValidationError as error:
            problems.append("; ".join(cattrs.transform_error(error, path="config")))
        else:
            return reader
    raise LaneError(f"lalamo cannot read the config.json of {name}: {problems[0]}. Add or correct those keys.")
