"""Refuses, when a run is planned, a model that would not give transformers' logits or that does not suit its step."""

import json
import sys
from functools import cache
from pathlib import Path

from launcher.lane import LaneError, Origin

from .architecture import Architecture
from .checkpoints import SINGLE_FILE, USE_UNQUANTIZED, Tensor, check_tensors, read_header, read_tensors, weight_files
from .configs import resolve_config
from .families import FAMILIES, read_architecture
from .hub_assets import remembered
from .models import HUB_TIMEOUT_SECONDS, ModelSource, is_lalamo_folder, model_folder, original_model, read_config

# lalamo reads this architecture and transformers does not, so there is nothing to compare it with.
LALAMO_ONLY = "llamba"

_MODEL_KEYS = ("model", "original")


def architecture_of(folder: Path) -> Architecture | None:
    """What a Hugging Face folder's config describes. None for a folder that only lalamo can read."""
    if is_lalamo_folder(folder):
        return None
    config, path = read_config(folder), folder / "config.json"
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    for key in ("quantization_config", "quantization"):
        if config.get(key) or text.get(key):
            raise LaneError(f"the model is already quantized: {path} has `{key}`. {USE_UNQUANTIZED}")
    if (model_type := config.get("model_type")) == LALAMO_ONLY:
        return None
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, LALAMO_ONLY]))
        raise LaneError(f"{path} has model_type {model_type!r}. lalamo reads only {known}.")
    return _architecture(path, path.read_bytes())


@cache
def _architecture(path: Path, content: bytes) -> Architecture:
    """Every step of a run asks again. `content` makes an edited file a new question."""
    return read_architecture(resolve_config(path))


def check_configs(settings: object, origin: Origin, unquantized: bool) -> None:
    """Checks the config of each model in `settings`. With `unquantized`, its `model` must be in full precision."""
    for key in _MODEL_KEYS:
        if (source := getattr(settings, key, None)) is None:
            continue
        try:
            if unquantized and key == "model":
                _require_unquantized(source, origin)
            if model := _planned_architecture(original_model(source, origin)):
                _check_length(model, getattr(settings, "tokens", 0))
        except LaneError as error:
            raise LaneError(str(error), key=error.key or key) from None


def check_checkpoints(settings: object) -> None:
    """Checks the tensors of each Hugging Face model in `settings` against its config."""
    for key in _MODEL_KEYS:
        try:
            if model := _planned_architecture(source := getattr(settings, key, None)):
                tensors = read_tensors(model_folder(source)) if isinstance(source, Path) else _hub_tensors(str(source))
                if tensors is not None:
                    check_tensors(model, tensors, source)
        except LaneError as error:
            raise LaneError(str(error), key=key) from None


def _planned_architecture(source: ModelSource | None) -> Architecture | None:
    if isinstance(source, Path):
        return architecture_of(model_folder(source)) if source.exists() else None
    config = _hub_config(source) if source else None
    return architecture_of(config.parent) if config else None


def _check_length(model: Architecture, tokens: int) -> None:
    if (longest := model.longest_exact_sequence) is not None and tokens > longest:
        raise LaneError(
            f"the model's `rope_scaling` (or `rope_parameters`) changes its frequencies past {longest} tokens, which "
            f"lalamo cannot do. Make `tokens` at most {longest}.",
            key="tokens",
        )


def _require_unquantized(source: ModelSource | None, origin: Origin) -> None:
    while isinstance(source, Path) and not source.exists():
        maker = origin(source)
        # A `quantize` step at 16 bits may round nothing. Its output is checked once it exists.
        if (
            type(maker).__module__.endswith(tuple(f"lanes.{lane}.settings" for lane in ("quantize", "yaqa", "train")))
            and getattr(maker, "bits", None) != 16
        ):
            raise LaneError(f"this model is already quantized, by an earlier step. {USE_UNQUANTIZED}")
        source = getattr(maker, "model", None)
    if isinstance(source, str) and (config := _hub_config(source)):
        source = config.parent
    if (
        isinstance(source, Path)
        and (path := model_folder(source) / SINGLE_FILE).exists()
        and is_lalamo_folder(path.parent)
    ):
        specs = {name: json.loads(spec) for name, spec in read_header(path)[1].items() if name.endswith(".spec")}
        if rounded := sorted(name for name, spec in specs.items() if spec["type"] != "FullPrecisionSpec"):
            raise LaneError(
                f"{source} is already quantized, as in {rounded[0].removesuffix('.spec')}. {USE_UNQUANTIZED}"
            )


def _hub_config(pinned: str) -> Path | None:
    """The downloaded config.json of `owner/name@commit`. None if the hub cannot be reached."""
    import huggingface_hub as hub  # The base install lacks it: see the note in models.py.

    repo, _, commit = pinned.partition("@")
    if isinstance(cached := hub.try_to_load_from_cache(repo, "config.json", revision=commit or None), str):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(repo, "config.json", revision=commit or None))
    except Exception:  # The type of a network error depends on the hub client's version.
        _note_unchecked(pinned)
        return None


def _hub_tensors(pinned: str) -> dict[str, Tensor] | None:
    """From the files if they are downloaded, and otherwise from their headers on the hub. None if that fails."""
    import huggingface_hub as hub

    repo, _, commit = pinned.partition("@")
    if (config := _hub_config(pinned)) and all(
        (config.parent / name).exists() for name in weight_files(config.parent) or [SINGLE_FILE]
    ):
        return read_tensors(config.parent)

    def ask() -> dict[str, Tensor]:
        files = hub.get_safetensors_metadata(repo, revision=commit, timeout=HUB_TIMEOUT_SECONDS).files_metadata
        return {
            name: Tensor(each.dtype, tuple(each.shape))
            for file in files.values()
            for name, each in file.tensors.items()
        }

    try:
        return {
            name: Tensor(dtype, tuple(shape))
            for name, (dtype, shape) in remembered(["tensors", 1, pinned], ask).items()
        }
    except Exception:  # The type of a network error depends on the hub client's version.
        _note_unchecked(pinned)
        return None


@cache
def _note_unchecked(pinned: str) -> None:
    print(
        f"note: the hub does not give the files of {pinned} now, so they are checked when they are downloaded.",
        file=sys.stderr,
    )
