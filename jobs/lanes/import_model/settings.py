"""The settings of `model.import`."""

from dataclasses import dataclass

from launcher.lane import setting

from ...inputs.models import MODEL_HELP, ModelSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
