"""Distils a quantized model: refits it if the teacher is given, trains it, and saves the best version seen."""

import json
import math
from statistics import fmean

import numpy as np
from lalamo.weight_matrix import FullPrecisionMatrix

from launcher.lane import Context, LaneError, Metrics

from ...data.dataset import Dataset, Split
from ...distill.hidden_loss import HiddenLoss
from ...distill.master_weights import Rates
from ...distill.refitted import Refitted
from ...distill.refitter import Refitter, require_same_layers
from ...distill.snapshots import from_checkpoint, in_checkpoint, with_snapshot
from ...distill.stages import Stages
from ...distill.starts import Starts, stored_starts
from ...distill.trainer import Trainer, batch_samples
from ...distill.updates import Schedule
from ...distill.validation import Validation
from ...model.layers import embedding_layers, linear_layers, stored_weights
from ...model.loading import AnyModel, load_model, model_grids, publish_model, size_mib, vocabulary_digest
from ...model.placement import on_devices
from ...model.sequences import READ_ROWS, batches
from ...outputs.files import UNFINISHED, remove_unfinished
from ...outputs.provenance import JsonObject
from ...quant.packing import is_integer_matrix
from ...quant.quantizer import Method
from ...quant.sizes import size_metrics
from ...runtime.checkpoint import checkpoint_record, checkpointing, load_checkpoint
from ...runtime.nodes import leave_nodes
from ...sketch.facts import output_damping
from ...sketch.store import Sketch, load_sketch_of
from .settings import Settings
from .teacher import ADVICE

# Lower than the default of `quantize`, because here the input factor is estimated from more tokens.
_DAMPING = 0.03


def new_refitter(
    settings: Settings, context: Context, trainer: Trainer, original: AnyModel, starts: Starts, sketch: Sketch
) -> Refitter:
    """A refitter with this lane's rounding options."""
    damping = output_damping(settings.sketch, _DAMPING)
    method = Method(_DAMPING, damping, settings.candidates, reorder=True, kernels=context.kernels)
    return Refitter(trainer.network, original, starts, sketch, method, context)


def _refit_tokens(settings: Settings, training: Split) -> int:
    """How many tokens the refit uses."""
    dataset, rows = training
    parts = batches(rows[: settings.refit_samples], READ_ROWS)
    return sum(int(dataset.sequences(part).lengths.sum()) for part in parts)


def _refit(
    settings: Settings, context: Context, model: AnyModel, trainer: Trainer, splits: tuple[Split, Split], starts: Starts
) -> Refitted:
    """New codes for each of the student's integer matrices, in the format that it has now."""
    assert settings.original is not None
    refitted, ((dataset, rows), held_out) = Refitted(starts, settings.checkpoint_seconds, context), splits
    trainer.clear()
    refitted.load()
    if not refitted.is_complete:
        original = load_model(settings.original)
        sketch = load_sketch_of(linear_layers(model.decoder) | embedding_layers(model.decoder), settings.sketch)
        refitter = new_refitter(settings, context, trainer, original, starts, sketch)
        _require_own_original(model, original)
        refitter.run((dataset, rows[: settings.refit_samples]), held_out, settings.rows_at_once, refitted)
    return refitted


def _hidden_loss(settings: Settings, context: Context, student: AnyModel) -> HiddenLoss | None:
    if settings.original is None or not (settings.hidden_weight and settings.steps):
        return None
    original = load_model(settings.original)
    require_same_layers(student.decoder, original.decoder)
    _require_own_original(student, original)
    return HiddenLoss(on_devices(original, context), settings.hidden_weight)


def _are_equal(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """numpy compares 16-bit floats slowly, so arrays of one dtype are compared by their bits."""
    if ours.dtype == theirs.dtype:
        ours, theirs = (array.view(f"u{array.itemsize}") for array in (ours, theirs))
    return np.array_equal(ours, theirs)


def _require_own_original(student: AnyModel, original: AnyModel) -> None:
    """No lane changes an embedding table that it does not quantize, so that tells apart two models of one shape."""
    if any(map(is_integer_matrix, linear_layers(original.decoder).values())):
        raise LaneError(f"this model is quantized. {ADVICE}", key="original")
    ours, theirs = (next(iter(embedding_layers(each.decoder).values())) for each in (student, original))
    if isinstance(ours, FullPrecisionMatrix) and not _are_equal(stored_weights(ours), stored_weights(theirs)):
        raise LaneError(f"this model's embedding table is not the student's. {ADVICE}", key="original")


def held_out_samples(settings: Settings, samples: int) -> int:
    """How many of the sequences of `data` are kept to validate on, if there is no `validation`."""
    return min(-(-samples // 10), settings.validation_samples)


def _split(settings: Settings, vocabulary: str) -> tuple[Split, Split]:
    """The training rows and the validation rows. Without `validation`, the last tenth of `data` is held out."""
    dataset = Dataset(settings.data, vocabulary)
    if settings.validation is not None:
        validation = Dataset(settings.validation, vocabulary, "validation")
        return (dataset, range(len(dataset))), (validation, range(min(len(validation), settings.validation_samples)))
    if len(dataset) < 2:
        raise LaneError("one sequence leaves none to validate on. Make more, or give `validation`.", key="data")
    samples = len(dataset) - held_out_samples(settings, len(dataset))
    return (dataset, range(samples)), (dataset, range(samples, len(dataset)))


def _start(
    settings: Settings,
    context: Context,
    model: AnyModel,
    starts: Starts,
    splits: tuple[Split, Split],
    saved: JsonObject | None,
    stages: Stages,
) -> tuple[Trainer, JsonObject]:
    """A trainer that starts from the refitted model, unless the given one is clearly better, and its history.

    The history is what losses.json and each checkpoint record. `saved` is that of a checkpoint, and the choice recorded
    in it is kept.
    """
    with stages.timing("placing"):
        trainer = Trainer(model, starts, context, Rates(*settings.rates), settings.rows_at_once, settings.seed)

    def start(matrices: Starts) -> None:
        with stages.timing("placing"):
            trainer.start(matrices)

    def validate() -> Validation:
        with stages.timing("validating"):
            return trainer.validate(*splits[1])

    def refit() -> Refitted:
        with stages.timing("refitting"):
            return _refit(settings, context, model, trainer, splits, starts)

    if saved is not None:
        was_refitted = saved["validation"][0]["kl"] == saved.get("refit_kl")
        start(refit().as_starts() if was_refitted else starts)
        return trainer, saved
    start(starts)
    kept = given = validate()
    scores = {"start_kl": given.kl}
    if settings.refits:
        refitted = refit()
        start(refitted.as_starts())
        kept = validate()
        scores["refit_kl"] = kept.kl
        refitted.save()
        print(f"refitted: validation KL {kept.kl:.5f}, from {given.kl:.5f}")
        # A few rows with one odd token each can hide a real gain, and the refit has seen more data than the start.
        if kept.is_clearly_worse(given):
            context.warn("refitting did not beat the starting model on validation, so it is dropped. Add data.")
            start(starts)
            kept = given
        elif kept.kl > given.kl:
            context.warn(
                "the refit is worse on validation, but within the noise, so it is kept. Validate on more rows."
            )
    context.log(0, validation_kl=kept.kl)
    return trainer, {"train_kl": [], "tokens": 0, **scores, "validation": [{"step": 0, "kl": kept.kl}]}


def run(settings: Settings, context: Context) -> Metrics:
    stages = Stages()
    with stages.timing("opening"):
        model = load_model(settings.model)
        training, validation = _split(settings, vocabulary_digest(model))
    checkpoint = context.output / UNFINISHED / "checkpoint.safetensors"
    saved = checkpoint_record(checkpoint) if checkpoint.exists() else None
    dataset, samples, grids = training[0], len(training[1]), model_grids(settings.model)
    starts = stored_starts(model.decoder, grids)
    trainer, history = _start(settings, context, model, starts, (training, validation), saved, stages)
    with stages.timing("snapshots"):
        schedule, best = Schedule(settings.steps, Rates(*settings.rates)), trainer.snapshot()
    if saved is not None:
        (trainer.state, best), _ = load_checkpoint(checkpoint, (trainer.state, in_checkpoint(best, starts)))
        best = from_checkpoint(best, starts)
        trainer.refresh()
        print(f"resuming from the checkpoint at step {len(history['train_kl'])}")
    losses, scores = history["train_kl"], history["validation"]
    validate_at = {-(-settings.steps * count // settings.validations) for count in range(1, settings.validations + 1)}
    hidden_loss = _hidden_loss(settings, context, model)

    context.progress("training", len(losses), settings.steps)
    with checkpointing(checkpoint, settings.checkpoint_seconds, context) as save_if_due:
        for step in range(len(losses) + 1, settings.steps + 1):
            rows = batch_samples(step - 1, settings.batch_size, samples, settings.seed)
            with stages.timing("updates" if losses else "first update"):
                loss = trainer.update(dataset, rows, schedule.rates(step - 1), hidden_loss)
            if not math.isfinite(loss):
                raise LaneError(f"the loss or a gradient is not finite at step {step}. Lower the learning rates.")
            losses.append(loss)
            history["tokens"] += int(dataset.sequences(rows).lengths.sum())
            print(f"step {step}: KL {loss:.5f}")
            context.log(step, train_kl=loss)
            if step in validate_at:
                with stages.timing("validating"):
                    score = trainer.validate(*validation).kl
                print(f"step {step}: validation KL {score:.5f}, from {scores[0]['kl']:.5f}")
                context.log(step, validation_kl=score)
                if score < min(each["kl"] for each in scores):
                    with stages.timing("snapshots"):
                        best = trainer.snapshot()
                scores.append({"step": step, "kl": score})
            context.progress("training", step, settings.steps)
            with stages.timing("checkpoints"):
                save_if_due((trainer.state, in_checkpoint(best, starts)), history)

    if not leave_nodes(context.node):
        return {}
    kept = min(scores, key=lambda each: each["kl"])
    start = history.get("start_kl", scores[0]["kl"])
    if losses and kept["kl"] == start:
        context.warn("no step beat the starting model on validation, so that is kept. Lower the rates, or add data.")
    sources = settings.model, settings.data, settings.validation, settings.sketch
    with stages.timing("saving"):
        model, matrices = with_snapshot(model, best, starts)
        folder = publish_model(model, context.output, "qad.train", settings, *sources, pending=matrices, grids=grids)
    print(f"time by stage: {stages}")
    (context.output / "losses.json").write_text(json.dumps(history))
    remove_unfinished(context.output)
    formats = {path: each.format for path, each in starts.items()}
    return {
        "steps": len(losses),
        "tokens": history["tokens"],
        **({"train_kl": fmean(losses[-max(1, len(losses) // 10) :])} if losses else {}),
        "start_kl": start,
        **({"refit_kl": history["refit_kl"]} if settings.refits else {}),
        **({"refit_tokens": _refit_tokens(settings, training)} if settings.refits else {}),
        "validation_kl": kept["kl"],
        "best_step": kept["step"],
        **size_metrics(size_mib(folder), linear_layers(model.decoder), formats),
    }
