"""Rounds a model's matrices, and saves the model with a list of each layer's format."""

import json
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from lalamo.modules import Decoder

from launcher.lane import Context, Metrics, Rehearsal

from ...formats import FORMAT_KEYS, UNQUANTIZED
from ...model.layers import Matrices, embedding_layers, layer_name, layout_of, linear_layers, with_layers
from ...model.loading import load_model, publish_model, rehearsed_model, size_mib
from ...model.shapes import layer_configs, other_dtypes
from ...outputs.files import remove_unfinished
from ...quant.allotment import FormatOptions, allot, stored_bytes
from ...quant.batching import Formats, quantize_matrices, rehearse_rounding
from ...quant.packing import to_lalamo
from ...quant.quantizer import Method
from ...runtime.compiled import rehearsing, size_bytes
from ...sketch.facts import output_damping, rehearsed_sketch, sketch_kind
from ...sketch.store import Sketch, load_sketch_of
from . import uzu
from .layer_formats import check_sketch, format_options
from .layer_names import check_patterns
from .settings import Settings


def _with_sketch_defaults(settings: Settings) -> Settings:
    """Fills in `method` and `output_damping`, whose defaults depend on the sketch."""
    kind, damping = sketch_kind(settings.sketch) if settings.sketch else None, settings.output_damping
    check_sketch(settings, kind)
    if damping is None:
        damping = output_damping(settings.sketch, settings.damping)
    return replace(settings, method=settings.method or ("ldlq" if kind == "ldlq" else "yaqa"), output_damping=damping)


def layer_options(
    settings: Settings, decoder: Decoder, warn: Callable[[str], None] = print
) -> tuple[Matrices, FormatOptions]:
    """The model's matrices, and the formats that each may get, with the largest last."""
    matrices = linear_layers(decoder)
    for warning in check_patterns(settings.layers, list(map(layer_name, matrices))):
        warn(warning)
    matrices |= embedding_layers(decoder)
    options = {
        path: format_options(settings, layer_name(path), *matrix.shape[-2:]) for path, matrix in matrices.items()
    }
    return matrices, options


def _uzu_problems(decoder: Decoder, matrices: Matrices, formats: Formats) -> list[str]:
    dtypes = {layer_name(path): np.dtype(matrix.dtype).name for path, matrix in matrices.items()} | other_dtypes(
        decoder
    )
    return uzu.problems({layer_name(path): format for path, format in formats.items()}, layer_configs(decoder), dtypes)


def _rounding(settings: Settings, sketch: Sketch, context: Context) -> tuple[Sketch, Method]:
    """The part of the sketch that the method uses (none for RTN, input factors for LDLQ), and the rounding options."""
    if settings.method in ("rtn", "ldlq"):
        sketch = {path: each._replace(output=None) for path, each in sketch.items() if settings.method == "ldlq"}
    candidates = settings.candidates if settings.within_groups else 0
    method = Method(settings.damping, settings.output_damping or 0.0, candidates, settings.reorder, context.kernels)
    return sketch, method


def run(settings: Settings, context: Context) -> Metrics:
    model = load_model(settings.model)
    matrices, options = layer_options(settings, model.decoder, context.warn)
    formats: Formats = {path: each[-1] for path, each in options.items()}
    settings = _with_sketch_defaults(settings)
    sketch = load_sketch_of(matrices, settings.sketch)
    if settings.size_mib is not None:
        formats = allot(model.decoder, matrices, options, sketch, settings.size_mib)
    uzu_problems = _uzu_problems(model.decoder, matrices, formats)
    if settings.for_uzu:
        uzu.refuse(uzu_problems)
    sketch, method = _rounding(settings, sketch, context)

    formats = {path: format for path, format in formats.items() if format.bits != UNQUANTIZED}
    layers = {}
    for path, quantized in quantize_matrices(matrices, formats, sketch, method, settings.batch_size, context).items():
        layers[path] = to_lalamo(quantized, is_sharded=matrices[path].is_sharded, layout=layout_of(matrices[path]))
    model = replace(model, decoder=with_layers(model.decoder, layers))
    folder = publish_model(model, context.output, "quantize", settings, settings.model, settings.sketch)
    named = {layer_name(path): format for path, format in formats.items()}
    listing = {name: {key: getattr(format, key) for key in FORMAT_KEYS} for name, format in named.items()}
    (context.output / "layers.json").write_text(json.dumps(listing, indent=2))
    remove_unfinished(context.output)
    for problem in uzu_problems:
        print(f"not for uzu: {problem}")
    if not uzu_problems and (doubt := uzu.format_doubt()):
        (context.warn if settings.for_uzu else print)(doubt)
    verdict = uzu.metric(uzu_problems)
    return {"method": str(settings.method), "layers": len(layers), "size_mib": size_mib(folder), "uzu": verdict}


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model = rehearsed_model(settings.model, rehearsal)
    matrices, options = layer_options(settings, model.decoder)
    formats = {path: each[-1] for path, each in options.items() if each[-1].bits != UNQUANTIZED}
    sketch = rehearsed_sketch(model.decoder, settings.sketch, rehearsal)
    codes = sum(math.prod(matrices[path].shape) for path in formats)
    packed = sum(stored_bytes(matrices[path], each[-1]) for path, each in options.items())
    rehearsal.needs(host_bytes=model.stored_bytes + size_bytes(sketch) + 2 * codes + packed, disk_bytes=codes + packed)
    with rehearsing(rehearsal):
        sketch, method = _rounding(settings, sketch, rehearsal.context)
        rehearse_rounding(matrices, formats, sketch, method, settings.batch_size, rehearsal)
