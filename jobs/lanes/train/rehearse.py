"""Rehearses `qad.train`, whose student and data may be the outputs of steps that have not run yet."""

import math
from pathlib import Path

import numpy as np
from lalamo.modules import Decoder

from launcher.lane import Rehearsal, Unknowable

from ...data.dataset import Dataset, PlaceholderDataset
from ...distill.master_weights import Rates
from ...distill.trainer import Starts, Trainer
from ...formats import UNQUANTIZED
from ...inputs.models import ModelSource, model_folder
from ...model.layers import linear_layers
from ...model.loading import PlaceholderModel, rehearsed_model
from ...quant.batching import Formats, rounding_flops
from ...quant.packing import placeholder_quantized, stored_formats
from ...runtime.compiled import rehearsing, size_bytes
from ...sketch.facts import rehearsed_sketch
from ..quantize.run import layer_options
from ..quantize.settings import Settings as QuantizeSettings
from .run import new_refitter
from .settings import Settings

# What refitting costs for each token, with its sums, counted in forward passes of the model.
_REFIT_PASSES = 4


def _student_formats(source: ModelSource, decoder: Decoder, rehearsal: Rehearsal) -> Formats:
    """The formats of the student's integer matrices, from its file or from the `quantize` step that will make it."""
    while isinstance(source, Path) and not source.exists():
        if isinstance(earlier := rehearsal.origin(source), QuantizeSettings):
            options = layer_options(earlier, decoder)[1]
            return {path: options[path][-1] for path in linear_layers(decoder) if options[path][-1].bits != UNQUANTIZED}
        source = earlier.model
    return stored_formats(model_folder(source), linear_layers(decoder)) if isinstance(source, Path) else {}


def _rehearsed_dataset(folder: Path, key: str, rehearsal: Rehearsal) -> PlaceholderDataset:
    """A placeholder shaped like the data set that is in `folder`, or that an earlier step will put there."""
    if folder.exists():
        return PlaceholderDataset(*Dataset(folder, key=key).targets(range(1)).top_ids.shape[1:])
    if not hasattr(earlier := rehearsal.origin(folder), "top_k"):
        raise Unknowable(f"its {key} has yet to be made, and not by qad.dataset")
    return PlaceholderDataset(earlier.tokens, earlier.top_k)


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model, rates = rehearsed_model(settings.model, rehearsal), Rates(*settings.rates)
    matrices, formats = linear_layers(model.decoder), _student_formats(settings.model, model.decoder, rehearsal)
    starts = {path: placeholder_quantized(matrices[path].shape, stored) for path, stored in formats.items()}
    dataset = _rehearsed_dataset(settings.data, "data", rehearsal)
    validation = _rehearsed_dataset(settings.validation, "validation", rehearsal) if settings.validation else dataset
    rehearsal.needs(flops=8 * model.parameters * settings.steps * settings.batch_size * dataset.tokens)
    with rehearsing(rehearsal):
        if settings.original is not None and starts:
            _rehearse_refit(settings, rehearsal, model, starts, dataset, validation)
        trainer = Trainer(model, rehearsal.context, rates, settings.rows_at_once, settings.seed, starts)
        snapshot, state = size_bytes(trainer.snapshot()), size_bytes(trainer.state)
        rehearsal.needs(host_bytes=model.stored_bytes + 2 * snapshot + 2 * state, disk_bytes=2 * (snapshot + state))
        trainer.validate(validation, range(1))
        if settings.steps:
            trainer.update(dataset, np.arange(settings.batch_size), rates)


def _rehearse_refit(
    settings: Settings, rehearsal: Rehearsal, model: PlaceholderModel, starts: Starts, *datasets: PlaceholderDataset
) -> None:
    """`datasets` are the training data and the validation data."""
    assert settings.original is not None
    original = rehearsed_model(settings.original, rehearsal)
    sketch, matrices = rehearsed_sketch(model.decoder, settings.sketch, rehearsal), linear_layers(model.decoder)
    for path in starts:
        *experts, rows, columns = matrices[path].shape
        has_factors = True, path in sketch and sketch[path].output is not None
        rehearsal.needs(flops=math.prod(experts) * rounding_flops(rows, columns, has_factors))
    samples = min(settings.refit_samples, getattr(rehearsal.origin(settings.data), "samples", settings.refit_samples))
    tokens, codes = samples * datasets[0].tokens, size_bytes([each.rounded for each in starts.values()])
    rehearsal.needs(
        flops=_REFIT_PASSES * 2 * model.parameters * tokens,
        host_bytes=original.stored_bytes + size_bytes(sketch),
        # Three sets of hidden states, in float32 at most: the teacher's, the student's, and the next ones of either.
        disk_bytes=codes + 3 * 4 * tokens * model.decoder.embedding.model_dim,
    )
    formats = {path: each.format for path, each in starts.items()}
    refitter = new_refitter(settings, rehearsal.context, model, original, formats, sketch)
    refitter.rehearse((datasets[0], range(1)), (datasets[1], range(1)), settings.rows_at_once)
