"""Converts a model to a lalamo folder."""

from pathlib import Path

from launcher.lane import Context, Metrics, Rehearsal

from ...model.loading import load_model, model_grids, publish_model, rehearsed_as_stored, size_mib
from .settings import Settings


def run(settings: Settings, context: Context) -> Metrics:
    context.progress("converting", 0, 0)
    model, grids = load_model(settings.model), model_grids(settings.model)
    folder = publish_model(model, context.output, "model.import", settings, settings.model, grids=grids)
    return {"size_mib": size_mib(folder)}


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model = rehearsed_as_stored(settings.model, rehearsal)
    # A hub model is downloaded first.
    copies = 1 if isinstance(settings.model, Path) else 2
    rehearsal.needs(host_bytes=model.converting_bytes, disk_bytes=copies * model.stored_bytes)
