"""Converts a model to a lalamo folder."""

from pathlib import Path

from launcher.lane import Context, Metrics, Rehearsal

from ...model.loading import load_model, publish_model, rehearsed_model, size_mib
from .settings import Settings


def run(settings: Settings, context: Context) -> Metrics:
    context.progress("converting", 0, 0)
    folder = publish_model(load_model(settings.model), context.output, "model.import", settings, settings.model)
    return {"size_mib": size_mib(folder)}


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    size = rehearsed_model(settings.model, rehearsal).stored_bytes
    downloaded = 0 if isinstance(settings.model, Path) else size
    rehearsal.needs(host_bytes=3 * size, disk_bytes=size + downloaded)
