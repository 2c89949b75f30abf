"""The `quantize` lane as the launcher sees it: what is checked before a run, and how results are shown."""

import math
import sys
from dataclasses import replace
from pathlib import Path

from launcher.lane import LaneError, Origin, halvings

from ...export.checks import check_exportable
from ...formats import spare_bits, spare_bytes
from ...inputs.models import pin_model
from ...inputs.shapes import planned_shapes, stored_dtype, value_bytes
from ...joined import largest, least_bits, options_by_part
from ..shared import builtin_lane
from . import uzu
from .display import DISPLAY
from .layer_formats import check_sketch, model_options
from .settings import RoundingSettings, Settings
from .target_settings import for_target


def prepare(settings: Settings) -> Settings:
    settings = for_target(settings)
    if settings.bits_per_weight is not None:
        _refuse_other_sizes(settings)
    if settings.sketch is None and (settings.method not in (None, "rtn") or settings.size_key):
        key = settings.size_key or "method"
        raise LaneError("this needs a sketch. Add `sketch: ${output:STEP}`, naming a yaqa.calibrate step.", key=key)
    if settings.method == "rtn" or settings.sketch is None:
        # Rounding to nearest ignores these settings. Resetting them makes a sweep over them collapse into one task.
        sketch = settings.sketch if settings.size_key else None
        settings = replace(settings, method="rtn", sketch=sketch, damping=0.0, output_damping=0.0)
        settings = replace(settings, within_groups=False, reorder=False)
    if not settings.within_groups:
        settings = replace(settings, candidates=1)
    return replace(settings, model=pin_model(settings.model, "model"))


def _refuse_other_sizes(settings: Settings) -> None:
    defaults = Settings(model=settings.model)
    for key in ("size_mib", "bits", "group_size", "type"):
        if getattr(settings, key) != getattr(defaults, key):
            fix = "Remove one of them" + ("." if key == "size_mib" else f", or fix the `{key}` of some in `layers`.")
            raise LaneError(f"`bits_per_weight` already chooses the matrices' formats. {fix}", key=key)


def check(settings: Settings, origin: Origin) -> None:
    if settings.sketch is not None:
        check_sketch(settings, planned_sketch_kind(settings.sketch, origin))
    check_formats(settings, origin, settings.size_mib, settings.bits_per_weight)


def planned_sketch_kind(sketch: Path, origin: Origin) -> str | None:
    """The `sketch` setting of the earlier step that will write this folder. Refuses a step that keeps no sketch."""
    if getattr(maker := origin(sketch), "keep_sketch", None) is False:
        raise LaneError("that yaqa.quantize step keeps no sketch. Give it `keep_sketch: true`.", key="sketch")
    return getattr(maker, "sketch", None)


def check_formats(
    settings: RoundingSettings, origin: Origin, size_mib: float | None = None, bits_per_weight: float | None = None
) -> None:
    """Refuses, before the model is imported or calibrated, the settings that would fail on its matrices."""
    if (shapes := planned_shapes(settings.model, origin, "model")) is None:
        return
    check_exportable(settings.target, settings.model, origin)
    matrices = shapes.matrices
    in_decoder = [name for name in matrices if not name.startswith("embedding.")]
    options = model_options(settings, matrices, shapes.layers, lambda note: print(f"note: {note}", file=sys.stderr))
    if settings.for_uzu:
        # lalamo keeps the model's dtype, except in the arrays that both it and uzu want in float32.
        names = (name for name in (*matrices, *shapes.other_arrays) if uzu.needed_dtype(name) != "float32")
        dtypes = dict.fromkeys(names, stored_dtype(settings.model, origin))
        uzu.refuse(uzu.problems({name: largest(each) for name, each in options.items()}, shapes.layers, dtypes))
    if size_mib is not None:
        width = value_bytes(settings.model, origin)
        smallest = sum(
            min(each.stored_bytes(matrices[name], width) for each in options_by_part(options[name])[None])
            for name in matrices
        )
        spare_bytes(size_mib, smallest + width * shapes.other_values, len(matrices), shapes.arrays)
    if bits_per_weight is not None:
        width = value_bytes(settings.model, origin)
        least = sum(least_bits(options[name], matrices[name], width) for name in in_decoder)
        spare_bits(bits_per_weight, least, sum(math.prod(matrices[name]) for name in in_decoder))


def ladder(settings: Settings) -> dict[str, list[int | None]]:
    """Batch sizes to try, largest first. None lets the lane size each batch from the device's memory."""
    return {"batch_size": [*halvings(settings.batch_size)] if settings.batch_size else [None, 4, 1]}


LANE = builtin_lane(
    Settings,
    summary="Round a model's matrices to integers, to nearest, with LDLQ or with YAQA, into `model/`",
    prepare=prepare,
    unquantized=True,
    check=check,
    ladder=ladder,
    display=DISPLAY,
)
