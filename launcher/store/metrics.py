"""The metrics and warnings that a child leaves in its output."""

import json
import math
from dataclasses import replace
from pathlib import Path

from ..protocol import METRICS_FILE, WARNINGS_FILE
from .home import Home
from .records import TaskStatus


def with_output(status: TaskStatus, home: Home, folder: Path) -> TaskStatus:
    """The status with this output, and with the metrics and warnings that the child left in it."""
    metrics: dict[str, object] = {}
    warnings = []
    if (folder / WARNINGS_FILE).is_file():
        warnings = (folder / WARNINGS_FILE).read_text(errors="replace").splitlines()
    if (folder / METRICS_FILE).is_file():
        try:
            # JSON has no NaN or infinity, so those stay text.
            metrics = {**json.loads((folder / METRICS_FILE).read_bytes(), parse_constant=str, parse_float=_finite)}
        except (ValueError, TypeError):
            warnings.append(f"{folder / METRICS_FILE} is not a JSON object, so no metrics are shown.")
    output = str(folder.relative_to(home.path))
    return replace(status, output=output, metrics=metrics, warnings=tuple(dict.fromkeys(warnings)))


def _finite(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text
