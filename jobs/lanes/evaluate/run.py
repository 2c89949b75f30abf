"""Compares a model with its original, on text that the model has not seen."""

import math
from dataclasses import astuple
from pathlib import Path

import numpy as np

from launcher.lane import Context, LaneError, Metrics, Rehearsal

from ...data.corpus import Corpus, read_corpus, rehearse_answers
from ...data.fingerprints import Overlap, row_overlaps
from ...inputs.data import describe_data
from ...inputs.data_checks import may_have_prompts
from ...inputs.models import model_folder
from ...model.forward import activation_dtype
from ...model.loading import load_model, rehearsed_model, size_mib, vocabulary_digest
from ...model.placement import on_devices
from ...model.scoring import Scores, compare
from ...model.sequences import Sequences, batches, placeholder_sequences
from ...outputs.files import remove_unfinished
from ...outputs.provenance import read_seen
from ...runtime.compiled import rehearsing
from ...runtime.mesh import batch_rows
from .overlap import USE_OTHER_TEXT, is_real_overlap
from .settings import Settings


def run(settings: Settings, context: Context) -> Metrics:
    model, original = load_model(settings.model), load_model(settings.original)
    if vocabulary_digest(model) != vocabulary_digest(original):
        raise LaneError("the two models have different tokenizers. Give the one this was made from.", key="original")
    seen = read_seen(model_folder(settings.model)) if isinstance(settings.model, Path) else np.zeros(0, np.uint64)
    with read_corpus(settings.data, original, settings.samples, settings.tokens, context) as corpus:
        samples = range(len(corpus))
        is_unseen = _unseen_rows(corpus, seen, settings, context)
        networks = on_devices(original, context), on_devices(model, context)
        corpus.answer(samples, original, networks[0], context)
        rows = batch_rows(networks[0].sharding, min(settings.batch_size, len(samples)))
        width = max(part.lengths.max() for part in corpus.parts(samples))
        totals, layer_errors, count, text_bytes = np.zeros(len(Scores._fields)), np.zeros(1), 0, 0
        for part in context.track("scoring", [part for part in batches(samples, rows) if is_unseen[part].any()]):
            batch = Sequences(*(values[is_unseen[part]] for values in astuple(corpus[part])))
            scores, by_layer = compare(*networks, batch, rows, width)
            totals, layer_errors = totals + np.array(scores), layer_errors + np.array(by_layer)
            for row, start, end in zip(batch.tokens, batch.starts, batch.lengths, strict=True):
                count += int(end - start)
                text_bytes += len(original.token_codec.tokenizer.decode(row[start:end].tolist()).encode())
    remove_unfinished(context.output)
    if not np.isfinite(totals).all():
        raise LaneError("the logits are not finite. Check both models' weights.")

    # Layer 0 is the embedding. The last entry is the final norm, which is left out.
    for layer, error in enumerate(layer_errors[:-1] / count):
        context.log(layer, error_by_layer=error)
    kl, loss, original_loss, agreement = (totals / count).tolist()
    return {
        "kl": kl,
        "perplexity": math.exp(loss),
        "original_perplexity": math.exp(original_loss),
        "bits_per_byte": loss * count / math.log(2) / max(1, text_bytes),
        "top1_agreement": agreement,
        "size_mib": size_mib(settings.model),
        "samples": int(is_unseen.sum()),
        "tokens": count,
        "activations": activation_dtype().name,
    } | ({} if is_unseen.all() else {"left_out": int((~is_unseen).sum())})


def _unseen_rows(corpus: Corpus, seen: np.ndarray, settings: Settings, context: Context) -> np.ndarray:
    """A mask of the rows to score. Warns of the others, or refuses the data if it really overlaps the training text."""
    overlaps = [overlap for part in corpus.parts(range(len(corpus))) for overlap in row_overlaps(part, seen)]
    is_unseen = np.array([overlap is Overlap.NONE for overlap in overlaps])
    if not is_unseen.all():
        found = (
            f"{(~is_unseen).sum()} of the {len(corpus)} sequences from {describe_data(settings.data)} (first, number "
            f"{is_unseen.argmin() + 1}) overlap the text this model was calibrated or trained on"
        )
        if not is_unseen.any() or is_real_overlap(overlaps.count(Overlap.ROW), len(corpus)):
            raise LaneError(f"{found}. {USE_OTHER_TEXT}", key="data")
        context.warn(f"{found}, and are left out of the scores.")
    return is_unseen


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    models = [rehearsed_model(source, rehearsal) for source in (settings.original, settings.model)]
    rehearsal.needs(
        flops=2 * sum(model.parameters for model in models) * settings.samples * settings.tokens,
        host_bytes=sum(model.stored_bytes for model in models) + models[0].stored_bytes,
    )
    with rehearsing(rehearsal):
        original, candidate = (on_devices(model, rehearsal.context) for model in models)
        if may_have_prompts(settings.data):
            rehearse_answers(original, settings.samples, settings.tokens)
        rows = batch_rows(original.sharding, min(settings.batch_size, settings.samples))
        compare(original, candidate, placeholder_sequences(rows, settings.tokens), rows, settings.tokens)
