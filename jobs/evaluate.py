"""The `eval` lane."""

import filecmp
import math
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.lane import Context, Lane, LaneError, Metrics, setting

from .inputs import PACKAGES
from .inputs.models import MODEL_HELP, ModelSource, model_folder, pin_model
from .inputs.text import DATA_HELP, DataSource, check_data, data_path


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    original: ModelSource = setting("the model to compare it with, given the same way")
    data: DataSource = setting(DATA_HELP, "builtin:heldout")
    samples: int = setting("sequences to score, at most", 32, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 512, minimum=2)
    batch_size: int = setting("sequences in a step; it changes memory and speed only", 4, minimum=1)
    held_out_from: DataSource | None = setting("the training data, so that a copy is refused before the run", None)


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    if settings.held_out_from is not None:
        training = data_path(settings.held_out_from, "held_out_from")
        if data == training or (data.is_file() and training.is_file() and filecmp.cmp(data, training, shallow=False)):
            raise LaneError(f"{data} is the training text. Evaluate on text that the model has not seen.", key="data")
    return replace(
        settings,
        model=pin_model(settings.model, "model"),
        original=pin_model(settings.original, "original"),
        data=data,
        held_out_from=None,
    )


def run(settings: Settings, context: Context) -> Metrics:
    import numpy as np

    from .core.data import answered, batches, read_sequences
    from .core.forward import activation_dtype
    from .core.mesh import batch_rows, device_sharding, put_batch
    from .core.model import load_model, place, size_mib, vocabulary_digest
    from .core.provenance import overlapping_rows, read_seen
    from .core.scoring import Scores, hidden_step, score_step

    model, original, data = load_model(settings.model), load_model(settings.original), data_path(settings.data)
    if vocabulary_digest(model) != vocabulary_digest(original):
        raise LaneError("the two models have different tokenizers. Give the one this was made from.", key="original")
    sequences = read_sequences(data, original, settings.samples, settings.tokens)
    seen = read_seen(model_folder(settings.model)) if isinstance(settings.model, Path) else np.zeros(0, np.uint64)
    if overlap := overlapping_rows(sequences, seen):
        raise LaneError(
            f"{len(overlap)} of the {len(sequences)} sequences from {data} (first, number {overlap[0] + 1}) overlap "
            "the text this model was calibrated or trained on. Evaluate on text that it has not seen.",
            key="data",
        )
    sharding = device_sharding(context.parallel)
    decoders = place(original.decoder, sharding), place(model.decoder, sharding)
    sequences = answered(sequences, range(len(sequences)), original, decoders[0], context)

    rows, width = batch_rows(sharding, min(settings.batch_size, len(sequences))), sequences.lengths.max()
    totals = np.zeros(len(Scores._fields))
    for samples in context.track("scoring", batches(range(len(sequences)), rows)):
        batch = sequences[samples]
        tokens, *bounds = (
            put_batch(sharding, array, rows) for array in (batch.tokens[:, :width], batch.lengths, batch.starts)
        )
        totals += np.array(
            score_step(*decoders, *(hidden_step(decoder, tokens) for decoder in decoders), tokens, *bounds)
        )
    if not np.isfinite(totals).all():
        raise LaneError("the logits are not finite. Check both models' weights.")

    scored = [
        row[start:end].tolist()
        for row, start, end in zip(sequences.tokens, sequences.starts, sequences.lengths, strict=True)
    ]
    count = sum(map(len, scored))
    text_bytes = sum(len(original.token_codec.tokenizer.decode(ids).encode()) for ids in scored)
    kl, loss, original_loss, agreement = (totals / count).tolist()
    return {
        "kl": kl,
        "perplexity": math.exp(loss),
        "original_perplexity": math.exp(original_loss),
        "bits_per_byte": loss * count / math.log(2) / max(1, text_bytes),
        "top1_agreement": agreement,
        "size_mib": size_mib(settings.model),
        "samples": len(sequences),
        "tokens": count,
        "activations": activation_dtype().name,
    }


LANE = Lane(
    summary="Score a model against its original on held-out text",
    settings=Settings,
    prepare=prepare,
    run=run,
    packages=PACKAGES,
)
