"""Which format a model is exported in, going by the step that rounded it. Nothing here imports JAX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.lane import LaneError, Origin

from ...export.registry import FORMATS, ExportTarget
from ...inputs.completeness import read_json_object
from ...inputs.models import ModelSource, model_folder
from ...outputs.base_model import model_record
from ...targets import NATIVE_TARGETS, Target
from ..quantize.settings import RoundingSettings
from .settings import Settings

OTHER_MODEL = "that step scores another model than this one. Give both the same `model`."


def chosen_target(settings: Settings, origin: Origin) -> ExportTarget | None:
    """None if that depends on a model that a step of unknown kind has yet to make."""
    source: ModelSource | None = settings.model
    while isinstance(source, Path) and not source.exists():
        if isinstance(step := origin(source), RoundingSettings):
            return _matching(settings.target, step.target)
        source = getattr(step, "model", None)
    if source is None:
        return settings.target
    path = model_folder(source) / "provenance.json" if isinstance(source, Path) else None
    record: Mapping[str, Any] = read_json_object(path) if path and path.is_file() else {}
    while record.get("sources") is not None:
        if record["lane"] in ("quantize", "yaqa.quantize"):
            return _matching(settings.target, record["settings"].get("target", "lalamo"))
        record = model_record(record)
    if settings.target is None:
        raise LaneError(f"no step has rounded this model for a target. Name one of {', '.join(FORMATS)}.", key="target")
    return settings.target


def _matching(asked: ExportTarget | None, rounded_for: Target) -> ExportTarget:
    if asked is not None and FORMATS[asked].grids not in (None, rounded_for, *NATIVE_TARGETS):
        raise would_round_twice(f"this model is rounded for {rounded_for}", asked)
    return asked or rounded_for


def would_round_twice(finding: str, target: ExportTarget) -> LaneError:
    return LaneError(
        f"{finding}, so {target} would round it a second time, and add to its error. "
        f"Set `target: {target}` in the step that quantizes it.",
        key="target",
    )
