"""The `model.import` lane."""

from dataclasses import dataclass, replace

from launcher.lane import Context, Lane, Metrics, setting

from .inputs import PACKAGES
from .inputs.models import MODEL_HELP, ModelSource, pin_model


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)


def prepare(settings: Settings) -> Settings:
    return replace(settings, model=pin_model(settings.model, "model"))


def run(settings: Settings, context: Context) -> Metrics:
    from .core.model import load_model, size_mib
    from .core.publish import publish_model

    context.progress("converting", 0, 0)
    folder = publish_model(load_model(settings.model), context.output, "model.import", settings, settings.model)
    return {"size_mib": size_mib(folder)}


LANE = Lane(
    summary="Convert a model to a lalamo folder, `model/`",
    settings=Settings,
    prepare=prepare,
    run=run,
    packages=PACKAGES,
)
