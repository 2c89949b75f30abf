"""Converting a Hugging Face model, from the hub or a folder, with lalamo's importer."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

import cattrs
import huggingface_hub
from lalamo import ConfigMap, FileSpec, LanguageModel, LanguageModelSpec
from lalamo.model_import.common import import_model
from lalamo.model_import.model_configs import ForeignLMConfig
from lalamo.model_import.origins import HuggingFaceOrigin, LocalOrigin
from lalamo.model_registry import ModelRegistry
from lalamo.modules import DecoderConfig
from lalamo.utils.sharding import ShardingConfig

from launcher.lane import LaneError

from ..inputs.models import read_config

# A base model has no chat template, and lalamo requires one. This one passes the text through.
_PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for message in messages %}{{ message['content'] }}{% endfor %}"


@dataclass(frozen=True)
class _SnapshotOrigin(LocalOrigin):
    """A downloaded repository. A registry entry may borrow some of its files from another one."""

    config: Path | None = None

    def resolve_file(self, file_spec: FileSpec, progress_callback: Any = None) -> Path:
        if file_spec.repo is not None:
            return HuggingFaceOrigin(file_spec.repo).resolve_file(file_spec)
        if file_spec.filename == "config.json" and self.config is not None:
            return self.config
        return super().resolve_file(file_spec)


def download(pinned: str) -> Path:
    return _snapshot(pinned, ["*.json", "*.safetensors", "*.jinja", "*.txt"])


def download_config(pinned: str) -> Path:
    repo, _, commit = pinned.partition("@")
    known = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=commit or None)
    return Path(known).parent if isinstance(known, str) else _snapshot(pinned, ["config.json"])


def _snapshot(pinned: str, patterns: list[str]) -> Path:
    repo, _, commit = pinned.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo,
                revision=commit or None,
                allow_patterns=patterns,
                ignore_patterns=["*/*", "consolidated*"],
            )
        )
    except OSError as error:
        raise LaneError(f"cannot download {repo}: {error}") from None


def convert(folder: Path, repo: str | None, sharding: ShardingConfig) -> LanguageModel:
    weights = tuple(sorted(path.name for path in folder.glob("*.safetensors")))
    if not weights:
        raise LaneError(f"{repo or folder} has no .safetensors weights. Save it again with safe serialization.")
    known = ModelRegistry.build().repo_to_model.get(repo or "")
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(known, LanguageModelSpec):
            spec = replace(known, origin=_SnapshotOrigin(str(folder), weights))
        else:
            config = Path(scratch) / "config.json"
            config.write_text(json.dumps(_with_older_keys(read_config(folder))))
            spec = LanguageModelSpec(
                vendor="",
                family="",
                name=repo or folder.name,
                size="",
                origin=_SnapshotOrigin(str(folder), weights, config=config),
                config_type=_config_type(config, repo or str(folder)),
                configs=_config_map(folder),
            )
        model = import_model(spec, sharding_config=sharding).model
    assert isinstance(model, LanguageModel)
    return model


def decoder_config(folder: Path, repo: str | None) -> DecoderConfig:
    """As `convert` would give it, from config.json alone."""
    if isinstance(known := ModelRegistry.build().repo_to_model.get(repo or ""), LanguageModelSpec):
        return known.config_type.from_json(folder / "config.json").to_decoder_config({})
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(_with_older_keys(read_config(folder))))
        return _config_type(config, repo or str(folder)).from_json(config).to_decoder_config({})


def _with_older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """lalamo reads the keys of transformers 4, some of which version 5 renamed."""
    older: dict[str, Any] = {"torch_dtype": config["dtype"]} if "dtype" in config else {}
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        older["rope_theta"] = rope["rope_theta"]
        older["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return older | config


def _config_type(config: Path, name: str) -> type[ForeignLMConfig]:
    """The first of lalamo's readers for this `model_type` that takes the file, the most used one first."""
    model_type = json.loads(config.read_text()).get("model_type")
    used = [spec.config_type for spec in ModelRegistry.build().models if isinstance(spec, LanguageModelSpec)]
    readers: dict[str, list[type[ForeignLMConfig]]] = {}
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


def _config_map(folder: Path) -> ConfigMap:
    try:
        has_template = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template") is not None
    except (OSError, ValueError) as error:
        raise LaneError(f"cannot read tokenizer_config.json ({error}). Save the tokenizer into {folder}.") from None

    def optional(name: str) -> FileSpec | None:
        return FileSpec(name) if (folder / name).is_file() else None

    return ConfigMap(
        generation_config=optional("generation_config.json"),
        chat_template=None if has_template else optional("chat_template.jinja") or _PLAIN_TEMPLATE,
    )
