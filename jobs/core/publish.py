"""Leaving a model in a step's output."""

from pathlib import Path
from typing import Any

from lalamo import LanguageModel

from ..inputs.models import ModelSource, model_folder
from .mesh import on_host
from .model_card import write_model_card
from .provenance import read_provenance, read_seen, write_provenance, write_seen


def publish_model(model: LanguageModel, output: Path, lane: str, settings: Any, *sources: ModelSource | None) -> Path:
    """Saves `model/`, which inherits the provenance and the text fingerprints of the folders among `sources`."""
    folder = output / "model"
    with on_host():
        model.save(folder)
    folders = [model_folder(source) for source in sources if isinstance(source, Path)]
    write_provenance(folder, lane, settings, sources=folders)
    write_model_card(folder, read_provenance(folder) or {})
    write_seen(folder, map(read_seen, folders))
    return folder
