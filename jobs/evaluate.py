"""The `eval` lane."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.lane import Context, Lane, LaneError, Metrics, Rehearsal, halvings, setting

from .inputs import PACKAGES
from .inputs.data import DATA_HELP, Data, check_data, check_held_out, described, may_have_prompts
from .inputs.models import MODEL_HELP, ModelSource, model_folder, pin_model, rehearsed_model, require_weights


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    original: ModelSource = setting("the model to compare it with, given the same way")
    data: Data = setting(DATA_HELP, "builtin:heldout")
    samples: int = setting("sequences to score, at most", 32, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 512, minimum=2)
    batch_size: int = setting("sequences in a step; it changes memory and speed only", 4, minimum=1)
    held_out_from: Data | None = setting("the training data, so that a copy is refused before the run", None)


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    if settings.held_out_from is not None:
        check_held_out(data, settings.held_out_from)
    return replace(
        settings,
        model=pin_model(settings.model, "model"),
        original=pin_model(settings.original, "original"),
        data=data,
        held_out_from=None,
    )


def run(settings: Settings, context: Context) -> Metrics:
    import numpy as np

    from .core.corpus import read_corpus
    from .core.files import UNFINISHED
    from .core.forward import activation_dtype
    from .core.mesh import batch_rows
    from .core.model import load_model, on_devices, size_mib, vocabulary_digest
    from .core.provenance import overlapping_rows, read_seen
    from .core.scoring import Scores, compare
    from .core.sequences import READ_ROWS, batches

    model, original = load_model(settings.model), load_model(settings.original)
    if vocabulary_digest(model) != vocabulary_digest(original):
        raise LaneError("the two models have different tokenizers. Give the one this was made from.", key="original")
    seen = read_seen(model_folder(settings.model)) if isinstance(settings.model, Path) else np.zeros(0, np.uint64)
    with read_corpus(settings.data, original, settings.samples, settings.tokens, context) as corpus:
        samples = range(len(corpus))
        if overlap := [
            rows[row] for rows in batches(samples, READ_ROWS) for row in overlapping_rows(corpus[rows], seen)
        ]:
            raise LaneError(
                f"{len(overlap)} of the {len(samples)} sequences from {described(settings.data)} (first, number "
                f"{overlap[0] + 1}) overlap the text this model was calibrated or trained on. Evaluate on text that it "
                "has not seen.",
                key="data",
            )
        networks = on_devices(original, context), on_devices(model, context)
        corpus.answer(samples, original, networks[0], context)
        rows = batch_rows(networks[0].sharding, min(settings.batch_size, len(samples)))
        width = max(part.lengths.max() for part in corpus.parts(samples))
        totals, drifts, count, text_bytes = np.zeros(len(Scores._fields)), np.zeros(1), 0, 0
        for batch in map(corpus.__getitem__, context.track("scoring", batches(samples, rows))):
            scores, by_layer = compare(*networks, batch, rows, width)
            totals, drifts = totals + np.array(scores), drifts + np.array(by_layer)
            for row, start, end in zip(batch.tokens, batch.starts, batch.lengths, strict=True):
                count += int(end - start)
                text_bytes += len(original.token_codec.tokenizer.decode(row[start:end].tolist()).encode())
    shutil.rmtree(context.output / UNFINISHED)
    if not np.isfinite(totals).all():
        raise LaneError("the logits are not finite. Check both models' weights.")

    # The embedding is layer 0. The last block is the norm.
    for layer, drift in enumerate(drifts[:-1] / count):
        context.log(layer, error_by_layer=drift)
    kl, loss, original_loss, agreement = (totals / count).tolist()
    return {
        "kl": kl,
        "perplexity": math.exp(loss),
        "original_perplexity": math.exp(original_loss),
        "bits_per_byte": loss * count / math.log(2) / max(1, text_bytes),
        "top1_agreement": agreement,
        "size_mib": size_mib(settings.model),
        "samples": len(samples),
        "tokens": count,
        "activations": activation_dtype().name,
    }


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    from .core.corpus import rehearse_answers
    from .core.hollow import hollow_model, hollow_sequences
    from .core.mesh import batch_rows
    from .core.model import on_devices
    from .core.scoring import compare
    from .core.steps import rehearsing

    models = [hollow_model(rehearsed_model(source, rehearsal)) for source in (settings.original, settings.model)]
    rehearsal.needs(
        flops=2 * sum(model.parameters for model in models) * settings.samples * settings.tokens,
        host_bytes=sum(model.stored_bytes for model in models) + models[0].stored_bytes,
    )
    with rehearsing(rehearsal):
        original, candidate = (on_devices(model, rehearsal.context) for model in models)
        if may_have_prompts(settings.data):
            rehearse_answers(original, settings.samples, settings.tokens)
        rows = batch_rows(original.sharding, min(settings.batch_size, settings.samples))
        compare(original, candidate, hollow_sequences(rows, settings.tokens), rows, settings.tokens)


LANE = Lane(
    summary="Score a model against its original on held-out text",
    settings=Settings,
    prepare=prepare,
    require=require_weights,
    run=run,
    rehearse=rehearse,
    ladder=lambda settings: {"batch_size": halvings(min(settings.batch_size, settings.samples))},
    packages=PACKAGES,
)
