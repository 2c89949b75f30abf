"""The `model.import` lane."""

from dataclasses import dataclass, replace
from pathlib import Path

from launcher.lane import Context, Lane, Metrics, Rehearsal, setting

from .inputs import PACKAGES
from .inputs.models import MODEL_HELP, ModelSource, pin_model, rehearsed_model, require_weights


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


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    from .core.hollow import hollow_model

    size = hollow_model(rehearsed_model(settings.model, rehearsal)).stored_bytes
    downloaded = 0 if isinstance(settings.model, Path) else size
    rehearsal.needs(host_bytes=3 * size, disk_bytes=size + downloaded)


LANE = Lane(
    summary="Convert a model to a lalamo folder, `model/`",
    settings=Settings,
    prepare=prepare,
    require=require_weights,
    run=run,
    rehearse=rehearse,
    packages=PACKAGES,
)
