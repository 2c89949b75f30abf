"""The `quantize` lane."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from launcher.lane import Context, Lane, LaneError, Metrics, Rehearsal, halvings, setting

from .inputs import PACKAGES, SKETCH_FOLDER
from .inputs.formats import UNQUANTIZED, Choice, Format, check_patterns, check_shape, chosen, known_widths, uzu_problems
from .inputs.models import MODEL_HELP, ModelSource, original_config, pin_model, rehearsed_model, require_weights

if TYPE_CHECKING:
    from .core.forward import LayerPath
    from .core.quantizer import Method
    from .core.sketch_store import Sketch

_ALLOTTED: list[dict[str, Any]] = [{"bits": bits, "group_size": size} for bits in (4, 8) for size in (128, 64, 32)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    method: Literal["rtn", "ldlq", "yaqa"] | None = setting("by default the best that the sketch allows", None)
    sketch: Path | None = setting("a `yaqa.calibrate` output", None)
    bits: Literal[4, 8] = setting("bits in a code", 4)
    group_size: Literal[32, 64, 128] = setting("weights that share a scale", 32)
    symmetric: bool | None = setting("store no zero points; by default only at 8 bits", None)
    hadamard: bool = setting("rotate both sides of each matrix, in blocks of 32", True)
    layers: tuple[Choice, ...] = setting("exceptions to those four, as in [{match: '*.down_projection', bits: 8}]", ())
    size_mib: float | None = setting("allot bits and group sizes from the sketch, to fit this size", None, minimum=0)
    embedding_bits: Literal[4, 8, 16] = setting("for the embedding and the head; 16 leaves them as they are", 16)
    for_uzu: bool = setting("refuse settings whose result the uzu engine cannot take", False)
    damping: float = setting("added to the input factor's diagonal, as a share of its mean", 0.1, minimum=0)
    output_damping: float | None = setting("the same for the output factor; by default by the tokens", None, minimum=0)
    within_groups: bool = setting("feed errors back inside each group too, and search for its grid", True)
    candidates: int = setting("grids that each group then tries; 1 is min-max alone", 16, minimum=1, maximum=256)
    reorder: bool = setting("round the weights that matter most first", True)
    batch_size: int | None = setting("matrices rounded at once; by default as memory allows", None, minimum=1)

    @property
    def format(self) -> Format:
        return Format(self.bits, self.group_size, self.symmetric, self.hadamard)


def prepare(settings: Settings) -> Settings:
    if settings.sketch is None and (settings.method not in (None, "rtn") or settings.size_mib is not None):
        key = "method" if settings.size_mib is None else "size_mib"
        raise LaneError("this needs a sketch. Add `sketch: ${output:STEP}`, naming a yaqa.calibrate step.", key=key)
    if settings.method == "rtn" or settings.sketch is None:
        # It uses none of these, so a sweep over them rounds to nearest once.
        sketch = None if settings.size_mib is None else settings.sketch
        settings = replace(settings, method="rtn", sketch=sketch, damping=0.0, output_damping=0.0)
        settings = replace(settings, within_groups=False, reorder=False)
    if not settings.within_groups:
        settings = replace(settings, candidates=1)
    return replace(settings, model=pin_model(settings.model, "model"))


def check(settings: Settings, origin: Callable[[Path], Any]) -> None:
    """What can be known before the model is imported or calibrated. `run` checks every layer."""
    widths = known_widths(original_config(settings.model, origin))
    formats = {name: _options(settings, name, None, width)[-1] for name, width in widths.items()}
    _check_uzu(settings, formats)
    if settings.sketch is not None:
        _check_sketch(settings, getattr(origin(settings.sketch), "sketch", None))


def _check_sketch(settings: Settings, kind: Any) -> None:
    for key, needs_gradients in (("method", settings.method == "yaqa"), ("size_mib", settings.size_mib is not None)):
        if needs_gradients and kind == "ldlq":
            raise LaneError("this needs gradients, and the sketch has none. Calibrate with `sketch: b`.", key=key)


def _check_uzu(settings: Settings, formats: dict[str, Format]) -> list[str]:
    problems = uzu_problems(formats)
    if problems and settings.for_uzu:
        raise LaneError(f"uzu cannot take this model. {'. '.join(problems)}.", key="for_uzu")
    return problems


def _options(settings: Settings, name: str, outputs: int | None, inputs: int) -> list[Format]:
    """The formats that a matrix may get: one, unless they are allotted."""
    if name.startswith("embedding."):
        options, outputs = [replace(settings.format, bits=settings.embedding_bits)], None
    else:
        # lalamo 0.17.0 cannot run rotated experts.
        fixed = chosen(name, settings.layers) | ({"hadamard": False} if ".experts." in name else {})
        allotted = [] if settings.size_mib is None else _ALLOTTED
        options = list(dict.fromkeys(replace(settings.format, **each | fixed) for each in allotted or [{}]))
        options = [option for option in options if inputs % option.group_size == 0] or options
    check_shape(name, outputs, inputs, options[-1])
    return options


def _completed(settings: Settings) -> Settings:
    """With the defaults that depend on the sketch."""
    from .core.sketch_facts import output_damping, sketch_kind

    kind, damping = settings.sketch and sketch_kind(settings.sketch), settings.output_damping
    _check_sketch(settings, kind)
    if damping is None:
        damping = output_damping(settings.sketch, settings.damping)
    return replace(settings, method=settings.method or ("ldlq" if kind == "ldlq" else "yaqa"), output_damping=damping)


def layer_options(settings: Settings, decoder: Any) -> "tuple[dict[LayerPath, Any], dict[LayerPath, list[Format]]]":
    """The matrices, and the formats that each may get. The last of them is the largest."""
    from .core.model import embedding_layers, layer_name, linear_layers

    matrices = linear_layers(decoder)
    check_patterns(settings.layers, list(map(layer_name, matrices)))
    matrices |= embedding_layers(decoder)
    options = {path: _options(settings, layer_name(path), *matrix.shape[-2:]) for path, matrix in matrices.items()}
    _check_uzu(settings, {layer_name(path): each[-1] for path, each in options.items()})
    return matrices, options


def _rounding(settings: Settings, sketch: "Sketch", context: Context) -> "tuple[Sketch, Method]":
    """The factors that the method uses, and its settings."""
    from .core.quantizer import Method

    if settings.method in ("rtn", "ldlq"):
        sketch = {path: each._replace(output=None) for path, each in sketch.items() if settings.method == "ldlq"}
    candidates = settings.candidates if settings.within_groups else 0
    return sketch, Method(
        settings.damping, settings.output_damping or 0.0, candidates, settings.reorder, context.kernels
    )


def run(settings: Settings, context: Context) -> Metrics:
    from .core.allotment import allot
    from .core.batching import quantize_matrices
    from .core.files import UNFINISHED
    from .core.model import layer_name, load_model, size_mib, with_layers
    from .core.packing import layout_of, to_lalamo
    from .core.publish import publish_model
    from .core.sketch_store import load_sketch_of

    model = load_model(settings.model)
    matrices, options = layer_options(settings, model.decoder)
    formats = {path: each[-1] for path, each in options.items()}
    settings = _completed(settings)
    sketch = {} if settings.sketch is None else load_sketch_of(matrices, settings.sketch / SKETCH_FOLDER)
    if settings.size_mib is not None:
        formats = allot(model.decoder, matrices, options, sketch, settings.size_mib)
    sketch, method = _rounding(settings, sketch, context)

    formats = {path: stored for path, stored in formats.items() if stored.bits != UNQUANTIZED}
    layers = {
        path: to_lalamo(quantized, is_sharded=matrices[path].is_sharded, layout=layout_of(matrices[path]))
        for path, quantized in quantize_matrices(
            matrices, formats, sketch, method, settings.batch_size, context
        ).items()
    }
    model = replace(model, decoder=with_layers(model.decoder, layers))
    folder = publish_model(model, context.output, "quantize", settings, settings.model, settings.sketch)
    named = {layer_name(path): replace(stored, symmetric=stored.is_symmetric) for path, stored in formats.items()}
    (context.output / "layers.json").write_text(json.dumps(named, indent=2, default=asdict))
    shutil.rmtree(context.output / UNFINISHED, ignore_errors=True)
    for problem in (problems := uzu_problems(named)):
        print(f"not for uzu: {problem}")
    uzu = "no" if problems else "yes"
    return {"method": str(settings.method), "layers": len(layers), "size_mib": size_mib(folder), "uzu": uzu}


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    from .core.allotment import stored_bytes
    from .core.batching import rehearse_rounding
    from .core.hollow import hollow_model, hollow_sketch, size_bytes
    from .core.sketch_facts import widest_output
    from .core.steps import rehearsing

    model = hollow_model(rehearsed_model(settings.model, rehearsal))
    matrices, options = layer_options(settings, model.decoder)
    formats = {path: each[-1] for path, each in options.items() if each[-1].bits != UNQUANTIZED}
    sketch = {} if settings.sketch is None else hollow_sketch(model.decoder, widest_output(settings.sketch, rehearsal))
    codes = sum(math.prod(matrices[path].shape) for path in formats)
    packed = sum(stored_bytes(matrices[path], each[-1]) for path, each in options.items())
    rehearsal.needs(host_bytes=model.stored_bytes + size_bytes(sketch) + 2 * codes + packed, disk_bytes=codes + packed)
    with rehearsing(rehearsal):
        sketch, method = _rounding(settings, sketch, rehearsal.context)
        rehearse_rounding(matrices, formats, sketch, method, settings.batch_size, rehearsal)


def ladder(settings: Settings) -> dict[str, list[int | None]]:
    return {"batch_size": [*halvings(settings.batch_size)] if settings.batch_size else [None, 4, 1]}


LANE = Lane(
    summary="Round a model's matrices to integers, to nearest, with LDLQ or with YAQA, into `model/`",
    settings=Settings,
    prepare=prepare,
    check=check,
    require=require_weights,
    run=run,
    rehearse=rehearse,
    ladder=ladder,
    packages=PACKAGES,
)
