"""The settings of `yaqa.quantize`."""

from dataclasses import dataclass

from launcher.lane import setting

from ..calibrate.settings import SketchSettings
from ..quantize.settings import RoundingSettings


@dataclass(frozen=True, kw_only=True)
class Settings(RoundingSettings, SketchSettings):
    keep_sketch: bool = setting("also save `sketch/`, for the refit of `qad.train` or for `quantize`", False)
    layers_at_once: int | None = setting("layers rounded together; by default as memory allows", None, minimum=1)
    spill: bool = setting("keep the activations on disk, even if they seem to fit on the cards", False)
