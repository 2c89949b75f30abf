"""The settings of `export`."""

from dataclasses import dataclass
from pathlib import Path

from launcher.lane import setting

from ...export.registry import ExportTarget
from ...inputs.models import MODEL_HELP, ModelSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    target: ExportTarget | None = setting("the format to write; by default the one that it was rounded for", None)
    evaluation: Path | None = setting("an `eval` output for this model, whose figures go into the card", None)
    base_model: str | None = setting("the original's hub id, for the card, if it was read from a folder", None)
    license: str | None = setting("the hub's name for its licence; by default as in the original's card", None)
