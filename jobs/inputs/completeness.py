"""Checks, as a task starts, that the models and data that its settings name have all their files, and whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.lane import LaneError

from .checkpoints import SINGLE_FILE, weight_files
from .data import DATASET_RECORD, is_dataset, weighted_sources
from .data_checks import check_data
from .hub_assets import file_digest, remembered
from .models import is_lalamo_folder, model_folder, pin_model, require_weights

MAKE_AGAIN = "Restore it, or run the step that made it again."


def require_complete(settings: object) -> None:
    """`prepare` cannot see an earlier step's output, and files may have changed since it ran."""
    for key in ("model", "original"):
        if (model := getattr(settings, key, None)) is not None:
            pin_model(model, key)
    require_weights(settings)
    for key in ("model", "original"):
        if isinstance(model := getattr(settings, key, None), Path):
            with _blaming(key):
                _check_model(model_folder(model))
    if isinstance(sketch := getattr(settings, "sketch", None), Path):
        with _blaming("sketch"):
            _check_records(sketch, "provenance.json")
    for key in ("data", "validation"):
        if (data := getattr(settings, key, None)) is not None:
            with _blaming(key):
                for part in weighted_sources(data):
                    if isinstance(part.source, Path):
                        check_dataset(part.source)
                    # Only a lane with `samples` reads text. Asking the hub again would gain nothing.
                    if hasattr(settings, "samples") and not str(part.source).startswith("hf://"):
                        check_data((part,), key, samples=1)


def check_dataset(folder: Path) -> None:
    """Refuses a `qad.dataset` output that lacks its record or a shard. Any other path passes."""
    if is_dataset(folder) or any(folder.glob("shard-*.safetensors")):
        for shard in read_json_object(folder / DATASET_RECORD).get("shards", ()):
            _check_arrays(folder / shard["file"])


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise LaneError(f"there is no {path}. {MAKE_AGAIN}") from None
    except (OSError, ValueError) as error:
        raise LaneError(f"{path} is damaged ({error}). {MAKE_AGAIN}") from None
    if not isinstance(record, dict):
        raise LaneError(f"{path} is damaged (it is not a JSON object). {MAKE_AGAIN}")
    return record


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except LaneError as error:
        raise LaneError(str(error), key=key) from None


def _check_model(folder: Path) -> None:
    for name in [SINGLE_FILE] if is_lalamo_folder(folder) else weight_files(folder):
        _check_arrays(folder / name)
    _check_records(folder, "tokenizer_config.json", "generation_config.json", "provenance.json")
    if (tokenizer := folder / "tokenizer.json").is_file():
        # Every step of a run has a copy, and hashing it is ten times as quick as parsing it.
        remembered(["JSON object", 1, file_digest(tokenizer)], lambda: bool(read_json_object(tokenizer)))


def _check_records(folder: Path, *names: str) -> None:
    """Checks those of the JSON files that exist."""
    for name in names:
        if (folder / name).exists():
            read_json_object(folder / name)


def _check_arrays(path: Path) -> None:
    """Opening a safetensors file reads only its header, and checks the file's length against it."""
    from safetensors import SafetensorError, safe_open  # The base install lacks it: see the note in models.py.

    if not path.is_file():
        raise LaneError(f"there is no {path}. {MAKE_AGAIN}")
    try:
        with safe_open(path, "numpy"):
            pass
    except (OSError, SafetensorError) as error:
        raise LaneError(f"{path} is cut short or damaged ({error}). {MAKE_AGAIN}") from None
