"""A model folder's grids.json, which has the grids that lalamo's own file cannot describe, such as 3 bits in 4."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from launcher.lane import LaneError

from ..formats import NumberFormat
from ..inputs.completeness import MAKE_AGAIN
from ..joined import JoinedFormat, MatrixFormat, Part
from .provenance import read_versioned

# Format 1 has no matrix in parts.
FORMAT = 2

# By the name of the matrix.
type Grids = Mapping[str, MatrixFormat]

_FILE = "grids.json"


def write_grids(folder: Path, grids: Grids) -> None:
    """Writes no file if lalamo's says all that there is to say."""
    if matrices := {name: asdict(grid) for name, grid in grids.items() if grid != grid.as_stored}:
        (folder / _FILE).write_text(json.dumps({"format": FORMAT, "matrices": matrices}, indent=2))


def read_grids(folder: Path) -> Grids:
    if not (path := folder / _FILE).is_file():
        return {}
    record = read_versioned(path, FORMAT)
    try:
        return {name: _format(fields) for name, fields in record["matrices"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LaneError(f"{path} is damaged ({error!r}). {MAKE_AGAIN}") from None


def _format(fields: dict[str, Any]) -> MatrixFormat:
    if "parts" in fields:
        return JoinedFormat(tuple((Part(**part), _grid(grid)) for part, grid in fields["parts"]))
    return _grid(fields)


def _grid(fields: dict[str, Any]) -> NumberFormat:
    return replace(NumberFormat(**fields), levels=tuple(fields["levels"]))


def true_format(name: str, stored: NumberFormat, rows: int, grids: Grids) -> MatrixFormat:
    """The grid of a matrix that lalamo's file describes as `stored`."""
    grid = grids.get(name, stored)
    if grid.as_stored != stored or (isinstance(grid, JoinedFormat) and grid.parts[-1][0].stop != rows):
        raise LaneError(f"the model's {_FILE} does not match its weights at {name}. {MAKE_AGAIN}", key="model")
    return grid
