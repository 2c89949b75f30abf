"""The `yaqa.quantize` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from collections.abc import Sequence

from launcher.lane import halvings

from ...inputs.data_checks import data_warnings
from ..calibrate.lane import prepare as prepare_sketching
from ..quantize.display import DISPLAY
from ..quantize.lane import check_formats
from ..quantize.target_settings import for_target
from ..shared import batch_size_ladder, builtin_lane, lazy
from .settings import Settings


def ladder(settings: Settings) -> dict[str, Sequence[object]]:
    """To save memory, round fewer layers together, then shrink the batch, and lastly keep activations on disk."""
    return {
        "layers_at_once": halvings(settings.layers_at_once) if settings.layers_at_once else [None, 1],
        **batch_size_ladder(settings.batch_size, settings.samples),
        "spill": [True] if settings.spill else [False, True],
    }


LANE = builtin_lane(
    Settings,
    summary="Sketch a few layers at a time and round them at once with YAQA, into `model/`",
    prepare=lambda settings: prepare_sketching(for_target(settings)),
    warnings=lambda settings: data_warnings(settings.data, settings.samples),
    unquantized=True,
    check=check_formats,
    rehearse=lazy(__package__, "rehearse.rehearse"),
    ladder=ladder,
    display=DISPLAY,
)
