"""The shapes of a model's matrices, as they are known when a run is planned."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from launcher.lane import LaneError, Origin

from .models import ModelSource, model_folder, original_config, original_model
from .remembered import ask_child


@dataclass(frozen=True)
class Shapes:
    # By layer name: the number of experts if it has any, then outputs and inputs.
    matrices: dict[str, list[int]]
    # The number of all the model's arrays, and of the values in those that are not in `matrices`.
    arrays: int
    other_values: int


def planned_shapes(model: ModelSource, origin: Origin, key: str) -> Shapes | None:
    """Of a model, or of the one that it will be made from. None if a step that names no model is to make it."""
    if (source := original_model(model, origin)) is None or not (config := original_config(source, origin)):
        return None
    try:
        return _shapes(str(source.absolute() if isinstance(source, Path) else source), json.dumps(config))
    except LaneError as error:
        raise LaneError(str(error), key=key) from None


@cache
def _shapes(source: str, config: str) -> Shapes:
    return Shapes(**cast(dict[str, Any], ask_child("model.shapes.describe", source, config)))


def value_bytes(model: ModelSource, origin: Origin) -> int:
    """The size of one weight as it is stored, going by the files where they are here, and else by the config."""
    source = original_model(model, origin)
    if isinstance(source, Path) and (path := min(model_folder(source).glob("*.safetensors"), default=None)):
        from safetensors import safe_open  # The base install lacks it: see the note in models.py.

        with safe_open(path, "numpy") as file:
            tensors = map(file.get_slice, file.keys())
            return 4 if {each.get_dtype() for each in tensors if len(each.get_shape()) > 1} == {"F32"} else 2
    config = original_config(model, origin)
    return 4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2
