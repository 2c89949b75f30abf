"""What the lanes that round a model share: choosing each matrix's format, and describing the result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from lalamo.modules import Decoder

from launcher.lane import Context, Metrics

from ...formats import FORMAT_KEYS, UNQUANTIZED
from ...model.layers import Matrices, embedding_layers, layer_name, linear_layers
from ...model.loading import PlaceholderModel, size_mib
from ...model.shapes import layer_configs, other_dtypes
from ...outputs.files import remove_unfinished
from ...outputs.grids import Grids
from ...quant.allotment import FormatOptions
from ...quant.batching import Formats, Rounder
from ...quant.quantizer import Method
from ...quant.sizes import size_metrics, stored_bytes
from ...runtime.compiled import size_bytes
from ...sketch.store import Sketch
from ...targets import NATIVE_TARGETS, gguf_type
from . import uzu
from .display import LAYERS_FILE
from .layer_formats import format_options, substitutions
from .layer_names import check_patterns
from .settings import RoundingSettings


def layer_options(
    settings: RoundingSettings, decoder: Decoder, warn: Callable[[str], None] = print
) -> tuple[Matrices, FormatOptions]:
    """The model's matrices, and the formats that each may get, with the largest last."""
    matrices = linear_layers(decoder)
    for warning in check_patterns(settings.layers, list(map(layer_name, matrices))):
        warn(warning)
    for warning in substitutions(settings, {layer_name(path): each.shape[-1] for path, each in matrices.items()}):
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


def quantized_only(formats: Formats) -> Formats:
    return {path: format for path, format in formats.items() if format.bits != UNQUANTIZED}


def method_of(settings: RoundingSettings, output_damping: float, context: Context) -> Method:
    candidates = settings.candidates if settings.within_groups else 0
    return Method(settings.damping, output_damping, candidates, settings.reorder, context.kernels)


def rounding_needs(model: PlaceholderModel, matrices: Matrices, formats: Formats, sketch: Sketch) -> dict[str, float]:
    """The host memory and disk that rounding and saving take, as `Rehearsal.needs` has them."""
    saved = sum(stored_bytes(matrices[path], format) for path, format in formats.items())
    rounded = sum(stored_bytes(matrices[path], format) for path, format in quantized_only(formats).items())
    largest_factors = max(map(size_bytes, sketch.values()), default=0)
    return {"host_bytes": model.streaming_bytes + largest_factors, "disk_bytes": rounded + saved}


class ModelPlan(NamedTuple):
    """The formats of the matrices that are to be quantized, and why uzu could not load the result."""

    matrices: Matrices
    formats: Formats
    uzu_problems: list[str]

    @classmethod
    def checked(cls, settings: RoundingSettings, decoder: Decoder, matrices: Matrices, formats: Formats) -> Self:
        problems = _uzu_problems(decoder, matrices, formats)
        if settings.for_uzu:
            uzu.refuse(problems)
        return cls(matrices, quantized_only(formats), problems)

    @property
    def grids(self) -> Grids:
        return {layer_name(path): format for path, format in self.formats.items()}

    def _listing(self, rounder: Rounder, positions: float | None) -> dict[str, dict[str, object]]:
        listing = {}
        for path, format in self.formats.items():
            shape, per_sequence = self.matrices[path].shape, rounder.prediction(path)
            listing[layer_name(path)] = {
                **({"type": name} if (name := gguf_type(format)) else {}),
                **{key: getattr(format, key) for key in FORMAT_KEYS},
                "bytes": format.stored_bytes(shape, 0),
                "true_bytes": format.true_bytes(shape),
                "predicted_kl": None if per_sequence is None or positions is None else per_sequence / positions,
            }
        return listing

    def finish(
        self, settings: RoundingSettings, folder: Path, rounder: Rounder, positions: float | None, context: Context
    ) -> Metrics:
        """Completes the output, once the model is saved in `folder`. `positions` is `gradient_positions`."""
        (context.output / LAYERS_FILE).write_text(json.dumps(self._listing(rounder, positions), indent=2))
        remove_unfinished(context.output)
        metrics = {"layers": len(self.formats), **size_metrics(size_mib(folder), self.matrices, self.formats)}
        if settings.target not in NATIVE_TARGETS:
            return metrics
        for problem in self.uzu_problems:
            print(f"not for uzu: {problem}")
        if not self.uzu_problems and (doubt := uzu.format_doubt()):
            (context.warn if settings.for_uzu else print)(doubt)
        return {**metrics, "uzu": uzu.metric(self.uzu_problems)}
