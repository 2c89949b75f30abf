"""The `yaqa.calibrate` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Display, halvings

from ...inputs.data_checks import check_amount, check_data, data_warnings
from ...inputs.models import pin_model
from ..shared import batch_size_ladder, builtin_lane, lazy
from .settings import Settings, SketchSettings

_MOST_GROUPS = 32


def prepare[Sketching: SketchSettings](settings: Sketching) -> Sketching:
    data = check_data(settings.data, "data", settings.samples)
    check_amount(data, settings.samples, settings.tokens)
    return replace(settings, model=pin_model(settings.model, "model"), data=data)


def ladder(settings: Settings) -> dict[str, list[int]]:
    """To save memory, first shrink the batch, and then split the layers into more groups."""
    least = settings.least_groups
    more = [groups for groups in reversed(halvings(_MOST_GROUPS)) if groups > least]
    return batch_size_ladder(settings.batch_size, settings.samples) | {"layer_groups": [least, *more]}


LANE = builtin_lane(
    Settings,
    summary="Sketch each layer's Fisher matrix into `sketch/`, for YAQA or LDLQ",
    prepare=prepare,
    warnings=lambda settings: data_warnings(settings.data, settings.samples),
    ladder=ladder,
    merge=lazy(__package__, "run.merge"),
    spans_nodes=True,
    unquantized=True,
    display=Display(artifact=None),
)
