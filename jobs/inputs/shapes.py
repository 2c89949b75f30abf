"""The shapes of a model's matrices, as they are known when a run is planned."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from launcher.lane import LaneError, Origin

from .checkpoints import read_header
from .child_process import ask_child
from .models import ModelSource, model_folder, original_config, original_model

# One layer's part of lalamo's config.json.
type LayerConfig = dict[str, Any]

_FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Shapes:
    # By layer name: the number of experts if it has any, then outputs and inputs.
    matrices: dict[str, list[int]]
    # The number of all the model's arrays, and of the values in those that are not in `matrices`.
    arrays: int
    other_values: int
    # The names of the float arrays that are not in `matrices`.
    other_arrays: list[str]
    # lalamo's config of the decoder.
    config: dict[str, Any]

    @property
    def layers(self) -> list[LayerConfig]:
        return list(self.config["transformer_config"]["layer_configs"])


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
    """The size of one weight as it is stored."""
    return 4 if stored_dtype(model, origin) == "float32" else 2


def stored_dtype(model: ModelSource, origin: Origin) -> str:
    """That of the model's matrices, going by the files where they are here, and else by the config."""
    source = original_model(model, origin)
    if isinstance(source, Path) and (path := min(model_folder(source).glob("*.safetensors"), default=None)):
        # `launch check` needs no weights, and `launch run` refuses a damaged file before it starts.
        with suppress(LaneError):
            found = {each.dtype for each in read_header(path)[0].values() if len(each.shape) > 1}
            # A 16-bit model may have a few float32 arrays, such as its convolutions.
            return next((name for code, name in _FLOAT_NAMES.items() if code in found), "bfloat16")
    config = original_config(model, origin)
    return str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
