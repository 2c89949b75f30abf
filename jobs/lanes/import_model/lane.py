"""The `model.import` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Display

from ...inputs.models import pin_model
from ..shared import builtin_lane
from .settings import Settings


def prepare(settings: Settings) -> Settings:
    return replace(settings, model=pin_model(settings.model, "model"))


LANE = builtin_lane(
    Settings, summary="Convert a model to a lalamo folder, `model/`", prepare=prepare, display=Display(artifact="model")
)
