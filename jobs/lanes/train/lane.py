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
    if settings.original is not None:
        settings = replace(settings, original=pin_model(settings.original, "original"))
    elif settings.sketch is not None or settings.steps == 0:
        key = "steps" if settings.sketch is None else "sketch"
        fix = "Add `original: ${output:STEP}`, or " + ("take a step." if key == "steps" else "make `sketch` null too.")
        raise LaneError(f"this is for refitting, which needs the unquantized model. {fix}", key=key)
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
