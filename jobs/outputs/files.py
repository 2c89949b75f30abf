"""Writing array files safely, and the folder in which a running lane keeps its partial work."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from safetensors.numpy import save_file

from launcher.lane import phase

# A subfolder of the output of a running lane. It holds what a later attempt needs in order to resume.
UNFINISHED = "unfinished"


@phase("disk")
def save_arrays(path: Path, arrays: Mapping[str, ArrayLike], metadata: dict[str, str] | None = None) -> None:
    """Writes a safetensors file atomically: an interrupted task leaves either the whole file or none."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    # safetensors writes an array's raw buffer and ignores its strides, so each must be contiguous.
    save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, partial, metadata)
    partial.replace(path)


def remove_unfinished(output: Path) -> None:
    """Deletes the partial work, once the lane no longer needs to resume."""
    shutil.rmtree(output / UNFINISHED, ignore_errors=True)
