"""The choices that decide what a sketch holds."""

import math
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

from .blocks import OutputLimits
from .fisher import Pass

_FIRST_PASSES = {"balanced": Pass.BALANCED, "b": Pass.GRADIENTS, "a": Pass.INPUTS, "ldlq": Pass.INPUTS}


class Recipe(NamedTuple):
    """The settings of `yaqa.calibrate` describe these."""

    # The passes over the data, in order.
    passes: tuple[Pass, ...]
    limits: OutputLimits
    labels: str
    seed: int
    # The dtype of the finished factors. They are summed in float32.
    precision: str

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From a lane's settings by name. Those in the provenance of an earlier release lack some."""
        kind, widest = settings.get("sketch", "b"), settings.get("widest_output")
        passes = [_FIRST_PASSES[kind]]
        if kind == "a":
            passes += islice(cycle([Pass.WEIGHTED_OUTPUTS, Pass.WEIGHTED_INPUTS]), settings["passes"] - 1)
        widest = 0 if kind == "ldlq" else math.inf if widest is None else widest
        limits = OutputLimits(widest, settings.get("output_block") or math.inf)
        labels, seed = settings.get("labels", "signs"), settings.get("seed", 0)
        return cls(tuple(passes), limits, labels, seed, settings.get("precision", "float32"))
