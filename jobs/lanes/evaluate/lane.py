"""The `eval` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Curve, Display, LaneError, Listing, Origin, Scatter

from ...inputs.data_checks import check_data, data_warnings, starts_with_prompts
from ...inputs.models import pin_model
from ..shared import batch_size_ladder, builtin_lane
from .overlap import check_against_earlier_steps, check_held_out
from .settings import ANSWERS_FILE, NEEDS_ANSWERS, SOURCES_FILE, Settings


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    if settings.held_out_from is not None:
        check_held_out(data, settings.held_out_from, settings.samples)
    if settings.original is None and starts_with_prompts(data, settings.samples):
        raise LaneError(NEEDS_ANSWERS, key="data")
    model, original = pin_model(settings.model, "model"), settings.original and pin_model(settings.original, "original")
    # `held_out_from` has done its job. Dropping it keeps it out of the cache key.
    return replace(settings, model=model, original=original, data=data, held_out_from=None)


def check(settings: Settings, origin: Origin) -> None:
    check_against_earlier_steps(settings.model, settings.data, settings.samples, origin)


LANE = builtin_lane(
    Settings,
    summary="Score a model on held-out text, alone or against its original",
    prepare=prepare,
    check=check,
    warnings=lambda settings: data_warnings(settings.data, settings.samples),
    ladder=lambda settings: batch_size_ladder(settings.batch_size, settings.samples),
    display=Display(
        artifact=None,
        curves={"error_by_layer": Curve("Error by layer, as a share of the hidden state", x_label="layer")},
        scatters=(
            Scatter("KL against size", x_metric="size_mib", y_metric="kl", x_label="size (MiB)"),
            Scatter("KL against bits per weight", x_metric="bits_per_weight", y_metric="kl", x_label="bits"),
        ),
        listings=(Listing("Scores by source", SOURCES_FILE), Listing("Greedy answers", ANSWERS_FILE)),
    ),
)
