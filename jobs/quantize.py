"""The `quantize` lane."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from launcher.lane import Context, Lane, LaneError, Metrics, setting

from .inputs import PACKAGES
from .inputs.models import MODEL_HELP, ModelSource, pin_model


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    method: Literal["rtn", "yaqa"] | None = setting("by default `yaqa` with a sketch, and `rtn` without", None)
    sketch: Path | None = setting("a `yaqa.calibrate` output", None)
    bits: Literal[4, 8] = setting("bits in a code", 4)
    group_size: Literal[32, 64, 128] = setting("weights that share a scale", 32)
    symmetric: bool = setting("store no zero points", False)
    hadamard: bool = setting("rotate both sides of each matrix, in blocks of 32", True)
    damping: float = setting("added to each factor's diagonal, as a share of its mean", 0.1, minimum=0)
    within_groups: bool = setting("feed errors back inside each group too, which is slower and better", False)
    scale_candidates: int = setting("scales that each group then tries; 1 is min-max alone", 8, minimum=1, maximum=64)


def prepare(settings: Settings) -> Settings:
    method = settings.method or ("rtn" if settings.sketch is None else "yaqa")
    if method == "yaqa" and settings.sketch is None:
        raise LaneError(
            "yaqa needs a sketch. Add `sketch: ${output:STEP}`, naming a yaqa.calibrate step.", key="method"
        )
    if method == "rtn":
        # It uses none of these, so a sweep over them rounds to nearest once.
        settings = replace(settings, sketch=None, damping=0.0, within_groups=False)
    if not settings.within_groups:
        settings = replace(settings, scale_candidates=1)
    return replace(settings, model=pin_model(settings.model, "model"), method=method)


def run(settings: Settings, context: Context) -> Metrics:
    from .core.grid import Grid
    from .core.model import dense_weights, layer_name, linear_layers, load_model, size_mib, with_layers
    from .core.packing import to_lalamo
    from .core.publish import publish_model
    from .core.quantizer import check_shape, quantize_layer
    from .core.sketch import Factors
    from .core.sketch_store import load_sketch, side_length, unpack

    model = load_model(settings.model)
    layers = linear_layers(model.decoder)
    grid = Grid(settings.bits, settings.group_size, settings.symmetric)
    for path, matrix in layers.items():
        check_shape(layer_name(path), matrix.shape, grid, hadamard=settings.hadamard)
    sketch = None if settings.sketch is None else load_sketch(settings.sketch)
    if sketch is not None:
        shapes = {path: (side_length(factors.output), side_length(factors.input)) for path, factors in sketch.items()}
        if shapes != {path: matrix.shape for path, matrix in layers.items()}:
            raise LaneError(f"{settings.sketch} is the sketch of another model. Calibrate this one.", key="sketch")

    candidates = settings.scale_candidates if settings.within_groups else 0
    for path in context.track("rounding", list(layers)):
        factors = None if sketch is None else Factors(*map(unpack, sketch.pop(path)))
        name, weights = layer_name(path), dense_weights(layers[path])
        result = quantize_layer(
            name, weights, factors, grid, hadamard=settings.hadamard, damping=settings.damping, candidates=candidates
        )
        if result.damping is not None and result.damping > settings.damping:
            context.warn(f"{name} needed damping {result.damping:g} for its Cholesky factor.")
        layers[path] = to_lalamo(result.quantized, is_sharded=layers[path].is_sharded)

    model = replace(model, decoder=with_layers(model.decoder, layers))
    folder = publish_model(model, context.output, "quantize", settings, settings.model, settings.sketch)
    return {"layers": len(layers), "size_mib": size_mib(folder)}


LANE = Lane(
    summary="Round the decoder's linear layers to integers, to nearest or with YAQA, into `model/`",
    settings=Settings,
    prepare=prepare,
    run=run,
    packages=PACKAGES,
)
