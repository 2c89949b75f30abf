"""The `qad.train` lane."""

import json
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from launcher.lane import Context, Lane, LaneError, Metrics, setting

from .inputs import PACKAGES
from .inputs.models import ModelSource, pin_model


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting("the student: a `quantize` output")
    data: Path = setting("a `qad.dataset` output")
    steps: int = setting("optimizer steps", 200, minimum=1)
    batch_size: int = setting("sequences in a step", 4, minimum=1)
    learning_rate: float = setting("Adam's peak rate for the weights, in quantization steps", 0.001, minimum=0)
    scale_learning_rate: float = setting("Adam's peak rate for the scales, as a share of each", 0.0007, minimum=0)
    checkpoint_seconds: float = setting("time between checkpoints; a task told to stop also saves one", 300, minimum=0)
    seed: int = setting("for the order of the data and the master weights' start", 0, minimum=0)


def prepare(settings: Settings) -> Settings:
    return replace(settings, model=pin_model(settings.model, "model"))


def run(settings: Settings, context: Context) -> Metrics:
    from .core.checkpoint import load_checkpoint, save_checkpoint
    from .core.dataset_store import Dataset
    from .core.distill import Schedule
    from .core.mesh import device_sharding
    from .core.model import load_model, size_mib, vocabulary_digest
    from .core.nodes import leave_nodes, on_any_node
    from .core.publish import publish_model
    from .core.trainer import Trainer, batch_samples

    model = load_model(settings.model)
    dataset = Dataset(settings.data, vocabulary_digest(model))
    trainer = Trainer(model, device_sharding(context.parallel), settings.seed)
    schedule = Schedule(settings.steps, settings.learning_rate, settings.scale_learning_rate)
    checkpoint = context.output / "checkpoint.safetensors"
    losses: list[float] = []
    if checkpoint.exists():
        trainer.state, losses = load_checkpoint(checkpoint, trainer.state)
        print(f"resuming from the checkpoint at step {len(losses)}")

    saved_at = time.monotonic()
    context.progress("training", len(losses), settings.steps)
    with context.deferred_stop() as stop:
        for step in range(len(losses), settings.steps):
            samples = batch_samples(step, settings.batch_size, len(dataset), settings.seed)
            loss = trainer.step(dataset, samples, schedule.rates(step))
            if not math.isfinite(loss):
                raise LaneError(f"the loss or a gradient is not finite at step {step + 1}. Lower the learning rates.")
            losses.append(loss)
            print(f"step {step + 1}: KL {loss:.5f}")
            context.progress("training", step + 1, settings.steps)
            if stopping := on_any_node(stop.is_set()):
                stop.set()
            if context.node.index == 0 and (stopping or time.monotonic() - saved_at >= settings.checkpoint_seconds):
                save_checkpoint(checkpoint, trainer.state, losses)
                saved_at = time.monotonic()
            if stopping:
                break

    trained = trainer.model()
    if not leave_nodes(context.node):
        return {}
    folder = publish_model(trained, context.output, "qad.train", settings, settings.model, settings.data)
    (context.output / "losses.json").write_text(json.dumps(losses))
    checkpoint.unlink(missing_ok=True)
    return {"steps": len(losses), "train_kl": fmean(losses[-max(1, len(losses) // 10) :]), "size_mib": size_mib(folder)}


LANE = Lane(
    summary="Distil a quantized model towards its teacher, into `model/`",
    settings=Settings,
    prepare=prepare,
    run=run,
    spans_nodes=True,
    packages=(*PACKAGES, "optax"),
)
