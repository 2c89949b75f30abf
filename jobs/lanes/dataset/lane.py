"""The `qad.dataset` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Display

from ...inputs.data import Data, WeightedSource, weighted_sources
from ...inputs.data_checks import check_data, data_warnings
from ...inputs.models import pin_model
from ..shared import batch_size_ladder, builtin_lane, lazy
from .settings import Settings


def _with_mix_in(settings: Settings) -> Data:
    if not settings.mix_in or not (sources := weighted_sources(settings.data)):
        return settings.data
    weight = sum(source.weight for source in sources) * settings.mix_in / (1 - settings.mix_in)
    return (*sources, WeightedSource(source="builtin:openings", weight=weight))


def prepare(settings: Settings) -> Settings:
    data = check_data(_with_mix_in(settings), "data", settings.samples)
    # `mix_in` is now one of the sources, and so is counted, hashed and sent to a remote machine as they are.
    return replace(settings, model=pin_model(settings.model, "model"), data=data, mix_in=0.0)


LANE = builtin_lane(
    Settings,
    summary="Make QAD data: the teacher's answers to prompts, or given text, with its top-k distribution",
    prepare=prepare,
    warnings=lambda settings: data_warnings(settings.data, settings.samples),
    ladder=lambda settings: batch_size_ladder(settings.largest_batch, settings.samples),
    merge=lazy(__package__, "run.merge"),
    display=Display(artifact=None),
)
