"""The first phase of `qad.train`, from its settings."""

import math
from typing import TYPE_CHECKING, Any

from launcher.lane import Context, LaneError, Rehearsal

from .inputs import SKETCH_FOLDER
from .inputs.models import rehearsed_model

if TYPE_CHECKING:
    from .core.forward import LayerPath
    from .core.packing import Quantized
    from .core.quantizer import Method
    from .core.streams import Rows
    from .train import Settings

# Less than `quantize`'s, as the input factor rests on more tokens here.
_DAMPING = 0.03
# Forward passes of the model that a token costs, with the sums.
_PASSES = 4


def _method(settings: "Settings", context: Context) -> "Method":
    from .core.quantizer import Method
    from .core.sketch_facts import output_damping

    damping = output_damping(settings.sketch, _DAMPING)
    return Method(_DAMPING, damping, settings.candidates, reorder=True, kernels=context.kernels)


def _require_original(model: Any, original: Any) -> None:
    if original.decoder.config != model.decoder.config:
        raise LaneError("the student has other layers than this model. Give the one it was made from.", key="original")


def _first_rows(settings: "Settings", training: "Rows") -> "Rows":
    return training[0], training[1][: settings.refit_samples]


def refit_tokens(settings: "Settings", training: "Rows") -> int:
    from .core.sequences import READ_ROWS, batches

    dataset, rows = _first_rows(settings, training)
    return sum(int(dataset.sequences(part).lengths.sum()) for part in batches(rows, READ_ROWS))


def refitted(
    settings: "Settings", context: Context, model: Any, training: "Rows", held_out: "Rows"
) -> "dict[LayerPath, Quantized]":
    from .core.model import embedding_layers, linear_layers, load_model
    from .core.packing import from_lalamo
    from .core.refitter import Refitter
    from .core.sketch_store import load_sketch_of

    assert settings.original is not None
    original, matrices, sketch = load_model(settings.original), linear_layers(model.decoder), {}
    _require_original(model, original)
    forms = {path: (each.signs, each.grid) for path, matrix in matrices.items() if (each := from_lalamo(matrix))}
    if settings.sketch is not None:
        sketch = load_sketch_of(matrices | embedding_layers(model.decoder), settings.sketch / SKETCH_FOLDER)
    refitter = Refitter(model, original, forms, sketch, _method(settings, context), context)
    return refitter.run(_first_rows(settings, training), held_out, settings.rows_at_once)


def rehearse_refit(
    settings: "Settings", rehearsal: Rehearsal, model: Any, starts: "dict[LayerPath, Quantized]", *datasets: Any
) -> None:
    from .core.batching import rounding_flops
    from .core.hollow import hollow_model, hollow_sketch, size_bytes
    from .core.model import linear_layers
    from .core.refitter import Refitter
    from .core.sketch_facts import widest_output

    assert settings.original is not None
    original, sketch = hollow_model(rehearsed_model(settings.original, rehearsal)), {}
    _require_original(model, original)
    if settings.sketch is not None:
        sketch = hollow_sketch(model.decoder, widest_output(settings.sketch, rehearsal))
    for path, matrix in linear_layers(model.decoder).items():
        (*experts, rows, columns), has_factors = (
            matrix.shape,
            (True, path in sketch and sketch[path].output is not None),
        )
        rehearsal.needs(flops=(path in starts) * math.prod(experts) * rounding_flops(rows, columns, has_factors))
    samples = min(settings.refit_samples, getattr(rehearsal.origin(settings.data), "samples", settings.refit_samples))
    tokens, codes = samples * datasets[0].tokens, size_bytes([each.rounded for each in starts.values()])
    rehearsal.needs(
        flops=_PASSES * 2 * model.parameters * tokens,
        host_bytes=original.stored_bytes + size_bytes(sketch),
        # Two models' hidden states and the next ones of one, in float32 at most.
        disk_bytes=codes + 3 * 4 * tokens * model.decoder.embedding.model_dim,
    )
    forms, context = {path: (each.signs, each.grid) for path, each in starts.items()}, rehearsal.context
    refitter = Refitter(model, original, forms, sketch, _method(settings, context), context)
    refitter.rehearse((datasets[0], range(1)), (datasets[1], range(1)), settings.rows_at_once)
