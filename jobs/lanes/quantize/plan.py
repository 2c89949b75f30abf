"""What the lanes that round a model share: choosing each matrix's format, and describing the result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from lalamo.modules import Decoder

from launcher.lane import Context, Metrics

from ...formats import FORMAT_KEYS
from ...joined import grids_by_part, is_unquantized, largest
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
from .layer_formats import model_options
from .settings import RoundingSettings


def layer_options(
    settings: RoundingSettings, decoder: Decoder, warn: Callable[[str], None] = print
) -> tuple[Matrices, FormatOptions]:
    """The model's matrices, and the formats that each may get."""
    matrices = linear_layers(decoder) | embedding_layers(decoder)
    shapes = {layer_name(path): matrix.shape for path, matrix in matrices.items()}
    options = model_options(settings, shapes, layer_configs(decoder), warn)
    return matrices, {path: options[layer_name(path)] for path in matrices}


def largest_formats(options: FormatOptions) -> Formats:
    """The formats unless a size is set, in which case none is larger."""
    return {path: largest(each) for path, each in options.items()}


def _uzu_problems(decoder: Decoder, matrices: Matrices, formats: Formats) -> list[str]:
    dtypes = {layer_name(path): np.dtype(matrix.dtype).name for path, matrix in matrices.items()} | other_dtypes(
        decoder
    )
    return uzu.problems({layer_name(path): format for path, format in formats.items()}, layer_configs(decoder), dtypes)


def quantized_only(formats: Formats) -> Formats:
    return {path: format for path, format in formats.items() if not is_unquantized(format)}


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
        """An entry for each matrix, or for each of its parts if they have formats of their own."""
        listing = {}
        for path, format in self.formats.items():
            for part, grid in grids_by_part(format).items():
                name, shape, per_sequence = layer_name(path), self.matrices[path].shape, rounder.prediction(path, part)
                if part:
                    name, shape = part.name_in(name), part.shape_in(shape)
                listing[name] = {
                    **({"type": type_name} if (type_name := gguf_type(grid)) else {}),
                    **{key: getattr(grid, key) for key in FORMAT_KEYS},
                    "bytes": format.stored_bytes(shape, 0),
                    "true_bytes": grid.true_bytes(shape),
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
