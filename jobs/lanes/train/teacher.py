"""Checking, when a run is planned, that `original` is the unquantized model that the student was made from."""

import filecmp
from pathlib import Path
from typing import NamedTuple

from launcher.lane import LaneError, Origin

from ...inputs.completeness import read_json_object
from ...inputs.models import ModelSource, hub_repo, model_folder
from ...inputs.shapes import planned_shapes
from ..quantize.settings import RoundingSettings
from .settings import Settings

ADVICE = "Give the unquantized model that the student was made from."


class _Lineage(NamedTuple):
    # The model that the first step read. None if that is not known.
    root: ModelSource | None
    is_quantized: bool


def check_original(settings: Settings, origin: Origin) -> None:
    """What cannot be told here, as when one model is a folder and the other a hub id, is checked by `run`."""
    if settings.original is None:
        return
    student, original = _lineage(settings.model, origin), _lineage(settings.original, origin)
    if original.is_quantized:
        raise LaneError(f"this model is quantized. {ADVICE}", key="original")
    if student.root is None or original.root is None or student.root == original.root:
        return
    shapes = [planned_shapes(getattr(settings, key), origin, key) for key in ("model", "original")]
    if _differ(student.root, original.root) or (
        all(shapes) and len({repr(each and each.matrices) for each in shapes}) > 1
    ):
        raise LaneError(f"the student is made from {student.root}, not from {original.root}. {ADVICE}", key="original")


def _lineage(source: ModelSource | None, origin: Origin) -> _Lineage:
    """Goes back through the steps that have yet to run, and then through the provenance of an output that exists."""
    is_quantized = False
    while isinstance(source, Path) and not source.exists():
        is_quantized |= isinstance(step := origin(source), Settings | RoundingSettings)
        source = getattr(step, "model", None)
    path = model_folder(source) / "provenance.json" if isinstance(source, Path) else None
    record = read_json_object(path) if path and path.is_file() else None
    while record and (model := record.get("settings", {}).get("model")):
        is_quantized |= record.get("lane") in ("quantize", "yaqa.quantize", "qad.train")
        source = Path(model) if model.startswith("/") else model
        is_model = (
            each for each in record.get("sources", ()) if each.get("lane") not in ("yaqa.calibrate", "qad.dataset")
        )
        record = next(is_model, None)
    return _Lineage(source, is_quantized)


def _differ(first: ModelSource, second: ModelSource) -> bool:
    """Whether two sources are known to hold different weights. One model saved in two ways is not told apart here."""
    if not (isinstance(first, Path) and isinstance(second, Path)):
        return isinstance(first, str) and isinstance(second, str) and hub_repo(first) != hub_repo(second)
    ours, theirs = (sorted(model_folder(folder).glob("*.safetensors")) for folder in (first, second))
    is_saved_alike = [path.stat().st_size for path in ours] == [path.stat().st_size for path in theirs]
    return is_saved_alike and not all(map(filecmp.cmp, ours, theirs))
