"""Writing the large files of an output."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

# In a lane's output while it runs: what a later attempt needs to carry on.
UNFINISHED = "unfinished"


def save_arrays(path: Path, arrays: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
    """An interrupted task leaves the whole file or none."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    # safetensors writes an array's buffer as it lies, whatever its strides.
    save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, partial, metadata)
    partial.replace(path)
