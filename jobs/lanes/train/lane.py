"""The `qad.train` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Curve, Display, LaneError, Origin, halvings

from ...inputs.models import pin_model
from ...packages import PACKAGES
from ..quantize.lane import planned_sketch_kind
from ..shared import builtin_lane, lazy
from .settings import Settings
from .teacher import check_original


def prepare(settings: Settings) -> Settings:
    if not settings.refits and (settings.sketch is not None or settings.steps == 0):
        key = "steps" if settings.sketch is None else "sketch"
        needs, fix = "the unquantized model", "Add `original: ${output:STEP}`"
        if settings.original is not None:
            needs, fix = "sequences", "Raise `refit_samples`"
        otherwise = "take a step" if key == "steps" else "make `sketch` null too"
        raise LaneError(f"this is for refitting, which needs {needs}. {fix}, or {otherwise}.", key=key)
    if settings.original is None and settings.hidden_weight:
        fix = "Add `original: ${output:STEP}`, with `refit_samples: 0` if there is to be no refit."
        raise LaneError(f"this loss needs the unquantized model. {fix}", key="hidden_weight")
    if settings.original is not None:
        if not (settings.refits or settings.hidden_weight):
            raise LaneError(
                "with `refit_samples` and `hidden_weight` at 0, nothing uses this. Remove it.", key="original"
            )
        settings = replace(settings, original=pin_model(settings.original, "original"))
    if settings.microbatch_size != "auto":
        settings = replace(settings, microbatch_size=settings.rows_at_once)
    return replace(settings, model=pin_model(settings.model, "model"))


def check(settings: Settings, origin: Origin) -> None:
    if settings.sketch is not None:
        # The refit can use a sketch of any kind, as long as the step keeps it.
        planned_sketch_kind(settings.sketch, origin)
    check_original(settings, origin)


LANE = builtin_lane(
    Settings,
    summary="Distil a quantized model towards its teacher, into `model/`",
    prepare=prepare,
    check=check,
    rehearse=lazy(__package__, "rehearse.rehearse"),
    ladder=lambda settings: {"microbatch_size": halvings(settings.rows_at_once)},
    spans_nodes=True,
    packages=(*PACKAGES, "optax"),
    display=Display(
        artifact="model",
        curves={"train_kl": Curve("Training loss (KL)"), "validation_kl": Curve("Validation loss (KL)")},
    ),
)
