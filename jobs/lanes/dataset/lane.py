"""The `qad.dataset` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Display

from ...inputs.data_checks import check_data, data_warnings
from ...inputs.models import pin_model
from ..shared import batch_size_ladder, builtin_lane, lazy
from .settings import Settings


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    return replace(settings, model=pin_model(settings.model, "model"), data=data)


LANE = builtin_lane(
    Settings,
    summary="Make QAD data: the teacher's answers to prompts, or given text, with its top-k distribution",
    prepare=prepare,
    warnings=lambda settings: data_warnings(settings.data, settings.samples),
    ladder=lambda settings: batch_size_ladder(settings.largest_batch, settings.samples),
    merge=lazy(__package__, "run.merge"),
    display=Display(artifact=None),
)
