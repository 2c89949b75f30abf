"""The `qad.train` lane."""

import json
import math
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from launcher.lane import Context, Lane, LaneError, Metrics, Rehearsal, Unknowable, halvings, setting

from . import quantize
from .inputs import PACKAGES
from .inputs.formats import UNQUANTIZED, Format
from .inputs.models import ModelSource, model_folder, pin_model, rehearsed_model, require_weights
from .refit import refit_tokens, refitted, rehearse_refit

if TYPE_CHECKING:
    from .core.dataset_store import Dataset
    from .core.forward import LayerPath
    from .core.hollow import HollowDataset
    from .core.streams import Rows
    from .core.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting("the student: a `quantize` output")
    data: Path = setting("a `qad.dataset` output")
    original: ModelSource | None = setting("the teacher; with it, each matrix is refitted before training", None)
    sketch: Path | None = setting("a `yaqa.calibrate` output, to round with YAQA there and not with LDLQ", None)
    refit_samples: int = setting("sequences to refit on, at most; their hidden states wait on disk", 256, minimum=1)
    candidates: int = setting("grids that each group tries when it is rounded again", 16, minimum=1, maximum=256)
    validation: Path | None = setting("another one; by default the last tenth of `data` is held out", None)
    validation_samples: int = setting("sequences to validate on, at most", 32, minimum=1)
    validations: int = setting("times to validate after the start, evenly spaced", 4, minimum=1)
    steps: int = setting("optimizer steps; 0 only refits", 200, minimum=0)
    batch_size: int = setting("sequences in a step", 4, minimum=1)
    microbatch_size: Literal["auto"] | int = setting(
        "sequences at once; it changes memory and speed only", 4, minimum=1
    )
    learning_rate: float = setting("Adam's peak rate for the weights, in quantization steps", 0.001, minimum=0)
    scale_learning_rate: float = setting("the same for the scales, as a share of each", 0.0003, minimum=0)
    zero_point_learning_rate: float = setting("the same for the zero points, in quantization steps", 0.001, minimum=0)
    norm_learning_rate: float = setting("the same for the norms' gains, as a share of each", 0.0003, minimum=0)
    checkpoint_seconds: float = setting("time between checkpoints; a task told to stop also saves one", 300, minimum=0)
    seed: int = setting("for the order of the data and the master weights' start", 0, minimum=0, maximum=2**31 - 1)

    @property
    def rates(self) -> tuple[float, float, float, float]:
        return self.learning_rate, self.scale_learning_rate, self.zero_point_learning_rate, self.norm_learning_rate

    @property
    def rows_at_once(self) -> int:
        return self.batch_size if self.microbatch_size == "auto" else min(self.microbatch_size, self.batch_size)


def prepare(settings: Settings) -> Settings:
    if settings.original is not None:
        settings = replace(settings, original=pin_model(settings.original, "original"))
    elif settings.sketch is not None or settings.steps == 0:
        key = "steps" if settings.sketch is None else "sketch"
        fix = "Add `original: ${output:STEP}`, or " + ("take a step." if key == "steps" else "make `sketch` null too.")
        raise LaneError(f"this is for refitting, which needs the teacher. {fix}", key=key)
    if settings.microbatch_size != "auto":
        settings = replace(settings, microbatch_size=settings.rows_at_once)
    return replace(settings, model=pin_model(settings.model, "model"))


def _split(settings: Settings, vocabulary: str) -> "tuple[Dataset, int, Rows]":
    """The training data with how many of its rows to use, and the validation data with its rows."""
    from .core.dataset_store import Dataset

    dataset = Dataset(settings.data, vocabulary)
    if settings.validation is not None:
        validation = Dataset(settings.validation, vocabulary, "validation")
        return dataset, len(dataset), (validation, range(min(len(validation), settings.validation_samples)))
    if len(dataset) < 2:
        raise LaneError("one sequence leaves none to validate on. Make more, or give `validation`.", key="data")
    samples = len(dataset) - min(-(-len(dataset) // 10), settings.validation_samples)
    return dataset, samples, (dataset, range(samples, len(dataset)))


def _start(
    settings: Settings, context: Context, model: Any, rows: "tuple[Rows, Rows]", earlier: dict[str, Any] | None
) -> "tuple[Trainer, dict[str, Any]]":
    """A trainer at the given model or the refitted one, whichever validates better, and the history so far.

    `earlier` is a checkpoint's history, whose choice stands.
    """
    from .core.masters import Rates
    from .core.trainer import Trainer

    new_trainer = partial(Trainer, model, context, Rates(*settings.rates), settings.rows_at_once, settings.seed)
    if earlier is not None:
        was_refitted = earlier["validation"][0]["kl"] == earlier.get("refit_kl")
        return new_trainer(refitted(settings, context, model, *rows) if was_refitted else None), earlier
    trainer = new_trainer()
    scores = {"start_kl": trainer.validate(*rows[1])}
    if settings.original is not None:
        del trainer
        trainer = new_trainer(refitted(settings, context, model, *rows))
        scores["refit_kl"] = trainer.validate(*rows[1])
        print(f"refitted: validation KL {scores['refit_kl']:.5f}, from {scores['start_kl']:.5f}")
        if not scores["refit_kl"] <= scores["start_kl"]:
            context.warn("refitting did not beat the starting model on validation, so it is dropped. Add data.")
            del trainer
            trainer = new_trainer()
    context.log(0, validation_kl=(score := min(scores.values())))
    return trainer, {"train_kl": [], "tokens": 0, **scores, "validation": [{"step": 0, "kl": score}]}


def run(settings: Settings, context: Context) -> Metrics:
    from .core.checkpoint import checkpoint_record, checkpointing, load_checkpoint
    from .core.distill import Schedule
    from .core.files import UNFINISHED
    from .core.masters import Rates
    from .core.model import load_model, size_mib, vocabulary_digest
    from .core.nodes import leave_nodes
    from .core.publish import publish_model
    from .core.trainer import batch_samples

    model = load_model(settings.model)
    dataset, samples, validation = _split(settings, vocabulary_digest(model))
    checkpoint = context.output / UNFINISHED / "checkpoint.safetensors"
    earlier = checkpoint_record(checkpoint) if checkpoint.exists() else None
    training = dataset, range(samples)
    trainer, history = _start(settings, context, model, (training, validation), earlier)
    schedule, best = Schedule(settings.steps, Rates(*settings.rates)), trainer.snapshot()
    if earlier is not None:
        (trainer.state, best), _ = load_checkpoint(checkpoint, (trainer.state, best))
        trainer.refresh()
        print(f"resuming from the checkpoint at step {len(history['train_kl'])}")
    losses, scores = history["train_kl"], history["validation"]
    validated = {-(-settings.steps * number // settings.validations) for number in range(1, settings.validations + 1)}

    context.progress("training", len(losses), settings.steps)
    with checkpointing(checkpoint, settings.checkpoint_seconds, context) as after_step:
        for step in range(len(losses) + 1, settings.steps + 1):
            rows = batch_samples(step - 1, settings.batch_size, samples, settings.seed)
            loss = trainer.step(dataset, rows, schedule.rates(step - 1))
            if not math.isfinite(loss):
                raise LaneError(f"the loss or a gradient is not finite at step {step}. Lower the learning rates.")
            losses.append(loss)
            history["tokens"] += int(dataset.sequences(rows).lengths.sum())
            print(f"step {step}: KL {loss:.5f}")
            context.log(step, train_kl=loss)
            if step in validated:
                score = trainer.validate(*validation)
                print(f"step {step}: validation KL {score:.5f}, from {scores[0]['kl']:.5f}")
                context.log(step, validation_kl=score)
                if score < min(each["kl"] for each in scores):
                    best = trainer.snapshot()
                scores.append({"step": step, "kl": score})
            context.progress("training", step, settings.steps)
            after_step((trainer.state, best), history)

    if not leave_nodes(context.node):
        return {}
    kept = min(scores, key=lambda each: each["kl"])
    start = history.get("start_kl", scores[0]["kl"])
    if losses and kept["kl"] == start:
        context.warn("no step beat the starting model on validation, so that is kept. Lower the rates, or add data.")
    sources = settings.model, settings.data, settings.validation, settings.sketch
    folder = publish_model(trainer.model(best), context.output, "qad.train", settings, *sources)
    (context.output / "losses.json").write_text(json.dumps(history))
    shutil.rmtree(checkpoint.parent, ignore_errors=True)
    return {
        "steps": len(losses),
        "tokens": history["tokens"],
        **({"train_kl": fmean(losses[-max(1, len(losses) // 10) :])} if losses else {}),
        "start_kl": start,
        **(
            {"refit_kl": history["refit_kl"], "refit_tokens": refit_tokens(settings, training)}
            if settings.original
            else {}
        ),
        "validation_kl": kept["kl"],
        "best_step": kept["step"],
        "size_mib": size_mib(folder),
    }


def _student_formats(source: Any, decoder: Any, rehearsal: Rehearsal) -> "dict[LayerPath, Format]":
    from .core.hollow import stored_formats
    from .core.model import linear_layers

    while isinstance(source, Path) and not source.exists():
        if isinstance(earlier := rehearsal.origin(source), quantize.Settings):
            options = quantize.layer_options(earlier, decoder)[1]
            return {path: options[path][-1] for path in linear_layers(decoder) if options[path][-1].bits != UNQUANTIZED}
        source = earlier.model
    return stored_formats(model_folder(source), linear_layers(decoder)) if isinstance(source, Path) else {}


def _hollow_dataset(folder: Path, key: str, rehearsal: Rehearsal) -> "HollowDataset":
    from .core.dataset_store import Dataset
    from .core.hollow import HollowDataset

    if folder.exists():
        return HollowDataset(*Dataset(folder, key=key).targets(range(1)).top_ids.shape[1:])
    if not hasattr(earlier := rehearsal.origin(folder), "top_k"):
        raise Unknowable(f"its {key} has yet to be made, and not by qad.dataset")
    return HollowDataset(earlier.tokens, earlier.top_k)


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    import numpy as np

    from .core.hollow import hollow_model, hollow_quantized, size_bytes
    from .core.masters import Rates
    from .core.model import linear_layers
    from .core.steps import rehearsing
    from .core.trainer import Trainer

    model, rates = hollow_model(rehearsed_model(settings.model, rehearsal)), Rates(*settings.rates)
    matrices, formats = linear_layers(model.decoder), _student_formats(settings.model, model.decoder, rehearsal)
    starts = {path: hollow_quantized(matrices[path].shape, stored) for path, stored in formats.items()}
    dataset: Any = _hollow_dataset(settings.data, "data", rehearsal)
    validation: Any = _hollow_dataset(settings.validation, "validation", rehearsal) if settings.validation else dataset
    rehearsal.needs(flops=8 * model.parameters * settings.steps * settings.batch_size * dataset.tokens)
    with rehearsing(rehearsal):
        if settings.original is not None and starts:
            rehearse_refit(settings, rehearsal, model, starts, dataset, validation)
        trainer = Trainer(model, rehearsal.context, rates, settings.rows_at_once, settings.seed, starts)
        snapshot, state = size_bytes(trainer.snapshot()), size_bytes(trainer.state)
        rehearsal.needs(host_bytes=model.stored_bytes + 2 * snapshot + 2 * state, disk_bytes=2 * (snapshot + state))
        trainer.validate(validation, range(1))
        if settings.steps:
            trainer.step(dataset, np.arange(settings.batch_size), rates)


LANE = Lane(
    summary="Distil a quantized model towards its teacher, into `model/`",
    settings=Settings,
    prepare=prepare,
    require=require_weights,
    run=run,
    rehearse=rehearse,
    ladder=lambda settings: {"microbatch_size": halvings(settings.rows_at_once)},
    spans_nodes=True,
    packages=(*PACKAGES, "optax"),
)
