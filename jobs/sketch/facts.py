"""What can be told about a `yaqa.calibrate` output from its settings and counts, without reading its factors."""

import math
from pathlib import Path

from lalamo.modules import Decoder

from launcher.lane import Rehearsal

from ..outputs.provenance import JsonObject, read_provenance
from .recipe import Recipe
from .store import Sketch, placeholder_sketch

# An output factor estimated from this many tokens is best damped by 1.0 times its mean diagonal. Its noise, and so the
# best damping, falls with the square root of the tokens.
_NOISY_TOKENS = 8192


def _settings(folder: Path) -> JsonObject:
    return dict((read_provenance(folder) or {}).get("settings", {}))


def sketch_kind(folder: Path) -> str | None:
    """The `sketch` setting that it was made with. None if it has no provenance record."""
    return _settings(folder).get("sketch")


def gradient_positions(folder: Path | None) -> float | None:
    """The mean number of positions whose gradients make up one of its samples. None if it has none, or is unknown."""
    record = (folder and read_provenance(folder)) or {}
    if "counts" not in record or record["settings"].get("sketch") == "ldlq":
        return None
    # A sequence's last token predicts nothing.
    return float(record["counts"]["tokens"] / record["counts"]["samples"] - 1)


def output_damping(folder: Path | None, input_damping: float) -> float:
    """The default damping for its output factors. If its token count is unknown, that is `input_damping`."""
    record = (folder and read_provenance(folder)) or {}
    return damping_for(record["counts"]["tokens"]) if "counts" in record else input_damping


def damping_for(tokens: int) -> float:
    """The default damping for output factors that are estimated from this many tokens."""
    return math.sqrt(_NOISY_TOKENS / tokens)


def rehearsed_sketch(decoder: Decoder, folder: Path | None, rehearsal: Rehearsal) -> Sketch:
    """A placeholder for the sketch that is in `folder`, or that an earlier step will put there."""
    if folder is None:
        return {}
    settings = vars(earlier) if (earlier := rehearsal.origin(folder)) else _settings(folder)
    recipe = Recipe.of(settings)
    return placeholder_sketch(decoder, recipe.limits, recipe.precision)
