"""A model folder's grids.json, which has the grids that lalamo's own file cannot describe, such as 3 bits in 4."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from launcher.lane import LaneError

from ..formats import NumberFormat
from ..inputs.completeness import MAKE_AGAIN
from .provenance import read_versioned

FORMAT = 1

# By the name of the matrix.
type Grids = Mapping[str, NumberFormat]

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
        matrices = record["matrices"].items()
        return {name: NumberFormat(**fields | {"levels": tuple(fields["levels"])}) for name, fields in matrices}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LaneError(f"{path} is damaged ({error!r}). {MAKE_AGAIN}") from None


def true_format(name: str, stored: NumberFormat, grids: Grids) -> NumberFormat:
    """The grid of a matrix that lalamo's file describes as `stored`."""
    if (grid := grids.get(name, stored)).as_stored != stored:
        raise LaneError(f"the model's {_FILE} does not match its weights at {name}. {MAKE_AGAIN}", key="model")
    return grid
