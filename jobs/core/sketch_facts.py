"""What is known of a `yaqa.calibrate` output without reading its factors."""

import math
from pathlib import Path
from typing import Any

from launcher.lane import Rehearsal

from .provenance import read_provenance

# An output factor from this few tokens is best damped by its own mean. Its noise falls with their square root.
_NOISY_TOKENS = 8192


def _settings(folder: Path) -> dict[str, Any]:
    return dict((read_provenance(folder) or {}).get("settings", {}))


def sketch_kind(folder: Path) -> str | None:
    return _settings(folder).get("sketch")


def output_damping(folder: Path | None, input_damping: float) -> float:
    """A sketch with no record is damped alike on both sides."""
    record = (folder and read_provenance(folder)) or {}
    return math.sqrt(_NOISY_TOKENS / record["counts"]["tokens"]) if "counts" in record else input_damping


def widest_output(folder: Path, rehearsal: Rehearsal) -> float:
    earlier = rehearsal.origin(folder)
    given = vars(earlier) if earlier else _settings(folder)
    widest = 0 if given.get("sketch") == "ldlq" else given.get("widest_output")
    return math.inf if widest is None else widest
