"""The `export` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace
from pathlib import Path

from launcher.lane import Display, LaneError, Origin

from ...export.checks import check_exportable
from ...inputs.models import HUB_ID, pin_model
from ...packages import PACKAGES
from ..evaluate.settings import Settings as EvaluationSettings
from ..shared import builtin_lane
from .choice import OTHER_MODEL, chosen_target
from .settings import Settings


def prepare(settings: Settings) -> Settings:
    if settings.base_model is not None and not (
        HUB_ID.fullmatch(settings.base_model) and "@" not in settings.base_model
    ):
        raise LaneError(f"{settings.base_model!r} is not a hub id. Write it as owner/name.", key="base_model")
    return replace(settings, model=pin_model(settings.model, "model"))


def check(settings: Settings, origin: Origin) -> None:
    if isinstance(settings.evaluation, Path) and (step := origin(settings.evaluation)) is not None:
        if not isinstance(step, EvaluationSettings):
            raise LaneError("that step's lane is not `eval`. Name one that is.", key="evaluation")
        if step.model != settings.model:
            raise LaneError(OTHER_MODEL, key="evaluation")
    if target := chosen_target(settings, origin):
        check_exportable(target, settings.model, origin)


LANE = builtin_lane(
    Settings,
    summary="Write a model for llama.cpp, MLX, vLLM or transformers, with a card that is fit to share",
    prepare=prepare,
    check=check,
    packages=(*PACKAGES, "gguf"),
    display=Display(artifact="model"),
)
