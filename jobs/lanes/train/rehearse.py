"""Rehearses `qad.train`, whose student and data may be the outputs of steps that have not run yet."""

import math
from pathlib import Path

import numpy as np
from lalamo.modules import Decoder

from launcher.lane import Rehearsal, Unknowable

from ...data.dataset import Dataset, PlaceholderDataset, Split
from ...distill.hidden_loss import HiddenLoss
from ...distill.master_weights import Rates
from ...distill.refitter import Needs
from ...distill.snapshots import in_checkpoint
from ...distill.starts import placeholder_start
from ...distill.trainer import Trainer
from ...inputs.models import ModelSource, model_folder
from ...model.layers import linear_layers
from ...model.loading import rehearsed_as_stored, rehearsed_model
from ...model.placement import on_devices
from ...quant.batching import Formats
from ...quant.packing import stored_formats
from ...runtime.compiled import array_sizes, rehearsing, size_bytes
from ...sketch.facts import rehearsed_sketch
from ..quantize.plan import largest_formats, layer_options, quantized_only
from ..quantize.settings import RoundingSettings
from .run import held_out_samples, new_refitter
from .settings import Settings


def _student_formats(source: ModelSource, decoder: Decoder, rehearsal: Rehearsal) -> Formats:
    """The formats of the student's integer matrices, from its file or from the step that will make it."""
    while isinstance(source, Path) and not source.exists():
        if isinstance(earlier := rehearsal.origin(source), RoundingSettings):
            formats = quantized_only(largest_formats(layer_options(earlier, decoder)[1]))
            return {path: formats[path] for path in linear_layers(decoder) if path in formats}
        source = earlier.model
    return stored_formats(model_folder(source), linear_layers(decoder)) if isinstance(source, Path) else {}


def _rehearsed_dataset(folder: Path, key: str, rehearsal: Rehearsal) -> tuple[PlaceholderDataset, int]:
    """A placeholder for the data set that is in `folder`, or that an earlier step will put there, and its length."""
    if folder.exists():
        dataset = Dataset(folder, key=key)
        return PlaceholderDataset(*dataset.targets(range(1)).top_ids.shape[1:]), len(dataset)
    if not hasattr(earlier := rehearsal.origin(folder), "top_k"):
        raise Unknowable(f"its {key} has yet to be made, and not by qad.dataset")
    return PlaceholderDataset(earlier.tokens, earlier.top_k), earlier.samples


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    """The functions come in the order in which the run first needs them."""
    model, rates = rehearsed_as_stored(settings.model, rehearsal), Rates(*settings.rates)
    matrices, formats = linear_layers(model.decoder), _student_formats(settings.model, model.decoder, rehearsal)
    starts = {path: placeholder_start(matrices[path].shape, stored) for path, stored in formats.items()}
    dataset, samples = _rehearsed_dataset(settings.data, "data", rehearsal)
    if settings.validation is None:
        held_out: Split = dataset, range(held_out_samples(settings, samples))
        samples -= len(held_out[1])
    else:
        validation, available = _rehearsed_dataset(settings.validation, "validation", rehearsal)
        held_out = validation, range(min(available, settings.validation_samples))
    token_flops = 10 if settings.hidden_weight else 8
    rehearsal.needs(flops=token_flops * model.parameters * settings.steps * settings.batch_size * dataset.tokens)
    with rehearsing(rehearsal):
        trainer = Trainer(model, starts, rehearsal.context, rates, settings.rows_at_once, settings.seed)
        trainer.start(starts)
        trainer.validate(held_out[0], range(1))
        refit = Needs(0, 0, 0)
        original = None if settings.original is None else rehearsed_model(settings.original, rehearsal)
        if original and settings.refits:
            trainer.clear()
            sketch = rehearsed_sketch(model.decoder, settings.sketch, rehearsal)
            refitter = new_refitter(settings, rehearsal.context, trainer, original, starts, sketch)
            fitted = dataset, range(max(1, min(samples, settings.refit_samples)))
            refit = refitter.rehearse(fitted, held_out, settings.rows_at_once)
            del refitter
            trainer.start(starts)
        snapshot = trainer.snapshot()
        if settings.steps:
            hidden_loss = None
            if original and settings.hidden_weight:
                hidden_loss = HiddenLoss(on_devices(original, rehearsal.context), settings.hidden_weight)
            trainer.update(dataset, np.arange(settings.batch_size), rates, hidden_loss)
    checkpoint = array_sizes((trainer.state, in_checkpoint(snapshot, starts))) if settings.steps else []
    packed, trained = size_bytes(snapshot), sum(math.prod(matrices[path].shape) for path in starts)
    # The refit's results stay on disk to the end. Its hidden states are gone before the first checkpoint, which is
    # written beside the one before it. The last checkpoint is still there when the model is saved.
    refitted, saved = packed if settings.refits else 0, packed + model.stored_bytes - 2 * trained
    disk_bytes = refitted + max(refit.disk_bytes, sum(checkpoint) + max(sum(checkpoint), saved))
    host_bytes = max(
        packed + refit.host_bytes,
        # On resuming, the best snapshot is there packed, and also unpacked, at twice the size. While training there
        # are up to three: the best, the next, and the one being saved. Saving also holds two arrays, and checks one.
        3 * packed + 3 * max(checkpoint) if checkpoint else 0,
        2 * packed + model.pending_bytes,
    )
    rehearsal.needs(flops=refit.flops, host_bytes=model.streaming_bytes + host_bytes, disk_bytes=disk_bytes)
