"""Refuses, when a run is planned, a model that another engine would not compute as we do. Nothing here imports JAX."""

from pathlib import Path

from launcher.lane import LaneError, Origin

from ..inputs.models import ModelSource, is_lalamo_folder, model_folder, original_config, original_model
from ..inputs.shapes import planned_shapes
from ..outputs.base_model import base_model
from ..targets import NATIVE_TARGETS
from ..tokens.files import download_tokenizer, has_tokenizer
from ..tokens.remembering import saved_tokens
from .description import Description, describe
from .gguf_tokenizer import read_vocabulary
from .registry import FORMATS, ExportTarget


def check_exportable(target: ExportTarget, model: ModelSource, origin: Origin) -> None:
    """A model that a step of unknown kind is to make is checked when it is exported."""
    root = original_model(model, origin)
    if target in NATIVE_TARGETS or root is None or (shapes := planned_shapes(root, origin, "model")) is None:
        return
    model_type = original_config(root, origin).get("model_type")
    if model_type is None and isinstance(root, Path):
        model_type = base_model(model_folder(root), None).model_type
    try:
        description = describe(shapes.config, model_type)
        require_engine(target, description)
        if target == "gguf" and (tokenizer := _tokenizer_json(root)):
            read_vocabulary(tokenizer, description.vocabulary)
    except LaneError as error:
        raise cannot_write(root, target, error) from None


def require_engine(target: ExportTarget, model: Description) -> None:
    if (engine := FORMATS[target].engine) and (problems := list(engine.problems(model))):
        lacking = f"{engine.name} would ignore in a {model.family} model"
        raise LaneError(f"it has {' and '.join(problems)}, which {lacking}. Use the target compressed-tensors.")


def cannot_write(model: ModelSource, target: ExportTarget, why: LaneError) -> LaneError:
    return LaneError(f"{model} cannot be written as {target}: {why}", key="target")


def _tokenizer_json(source: ModelSource) -> str | None:
    """None if the files are not here, as `launch check` allows. A run without them is refused by its lane."""
    try:
        folder = model_folder(source) if isinstance(source, Path) else download_tokenizer(source)
    except LaneError:
        return None
    if not has_tokenizer(folder):
        return None
    if is_lalamo_folder(folder):
        return (folder / "tokenizer.json").read_text(encoding="utf-8")
    return saved_tokens(folder).tokenizer
