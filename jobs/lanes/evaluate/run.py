"""Compares a model with its original, on text that the model has not seen."""

import math
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from lalamo.utils.sharding import LogicalAxis

from launcher.lane import Context, LaneError, Metrics, Rehearsal

from ...data.corpus import Corpus, read_corpus, rehearse_answers
from ...data.fingerprints import Overlap, row_overlaps
from ...inputs.data import describe_data
from ...inputs.data_checks import may_have_prompts
from ...inputs.models import model_folder
from ...model.forward import Network, activation_dtype
from ...model.loading import AnyModel, load_model, rehearsed_as_stored, size_mib, vocabulary_digest
from ...model.placement import device_bytes, on_devices
from ...model.scoring import Scores, compare
from ...model.sequences import Sequences, batches, placeholder_sequences
from ...outputs.files import remove_unfinished
from ...outputs.provenance import read_seen
from ...runtime.compiled import rehearsing
from ...runtime.mesh import axis_size, batch_rows
from .overlap import USE_OTHER_TEXT, is_real_overlap
from .settings import Settings

# The share of a device's memory that the two models may take and still stay there whole.
_RESIDENT_SHARE = 0.8
# The share for the hidden states of the batches that go through streamed models together.
_HIDDEN_SHARE = 0.125
# How many times longer than the longest row a padded row may be.
_MOST_PADDING = 4


def run(settings: Settings, context: Context) -> Metrics:
    model, original = load_model(settings.model), load_model(settings.original)
    if vocabulary_digest(model) != vocabulary_digest(original):
        raise LaneError("the two models have different tokenizers. Give the one this was made from.", key="original")
    seen = read_seen(model_folder(settings.model)) if isinstance(settings.model, Path) else np.zeros(0, np.uint64)
    with read_corpus(settings.data, original, settings.samples, settings.tokens, context) as corpus:
        samples = range(len(corpus))
        is_unseen = _unseen_rows(corpus, seen, settings, context)
        answers = partial(corpus.answer, samples, original, context=context)
        has_prompts = any(part.unanswered.any() for part in corpus.parts(samples))
        networks = _place(original, model, context, answers if has_prompts else None)
        rows = batch_rows(networks[0].sharding, min(settings.batch_size, len(samples)))
        width = _width(networks[0], max(part.lengths.max() for part in corpus.parts(samples)), settings.tokens)
        parts = [part for part in batches(samples, rows) if is_unseen[part].any()]
        totals, layer_errors, count, text_bytes = np.zeros(len(Scores._fields)), np.zeros(1), 0, 0
        for group in context.track("scoring", list(batched(parts, _batches_at_once(networks, rows, width, context)))):
            scored = [Sequences(*(values[is_unseen[part]] for values in astuple(corpus[part]))) for part in group]
            scores, by_layer = compare(*networks, scored, rows, width)
            totals, layer_errors = totals + scores, layer_errors + by_layer
            for batch in scored:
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


def _place(
    original: AnyModel, model: AnyModel, context: Context, answer: Callable[[Network], None] | None
) -> tuple[Network, Network]:
    """Both models on the devices, whole if they fit together. `answer` is first given the original, if there is one."""
    size = sum(device_bytes(each, context) for each in (original, model))
    if context.memory_bytes is None or size <= _RESIDENT_SHARE * context.memory_bytes:
        network = on_devices(original, context)
        candidate = on_devices(model, context)
        if answer is not None:
            answer(network)
        return network, candidate
    # Answering goes through the blocks once for each token, and so has the devices to itself.
    if answer is not None:
        answer(on_devices(original, context))
    return on_devices(original, context, budget_bytes=0), on_devices(model, context, budget_bytes=0)


def _width(network: Network, longest: int, tokens: int) -> int:
    """The tokens to pad rows to. On a card, some padding costs less than compiling what the rehearsal has not."""
    is_cpu = network.sharding.mesh.devices.flat[0].platform == "cpu"
    return int(longest) if is_cpu or _MOST_PADDING * longest < tokens else tokens


def _batches_at_once(networks: tuple[Network, Network], rows: int, width: int, context: Context) -> int:
    """How many batches share one pass through the blocks. Each pass reads a streamed model from disk again."""
    if context.memory_bytes is None or all(network.is_resident for network in networks):
        return 1
    channels = 0
    for decoder in (network.embeddings for network in networks):
        side_inputs = decoder.per_layer_embedding
        channels += decoder.embedding.model_dim + (side_inputs.token_embedding.shape[-1] if side_inputs else 0)
    device_rows = rows // axis_size(networks[0].sharding, LogicalAxis.BATCH)
    batch_bytes = device_rows * width * channels * activation_dtype().itemsize
    return max(1, int(_HIDDEN_SHARE * context.memory_bytes) // batch_bytes)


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
    original, model = (rehearsed_as_stored(source, rehearsal) for source in (settings.original, settings.model))
    context = rehearsal.context
    with rehearsing(rehearsal):
        answers = partial(rehearse_answers, samples=settings.samples, tokens=settings.tokens)
        networks = _place(original, model, context, answers if may_have_prompts(settings.data) else None)
        rows = batch_rows(networks[0].sharding, min(settings.batch_size, settings.samples))
        count = min(_batches_at_once(networks, rows, settings.tokens, context), -(-settings.samples // rows))
        compare(*networks, [placeholder_sequences(rows, settings.tokens)] * count, rows, settings.tokens)
        # Resident models are read one after the other, and streamed ones side by side.
        reading = max if all(network.is_resident for network in networks) else sum
    by_source = {settings.original: original, settings.model: model}
    downloads = sum(each.stored_bytes for source, each in by_source.items() if isinstance(source, str))
    rehearsal.needs(
        flops=2 * (original.active_parameters + model.active_parameters) * settings.samples * settings.tokens,
        host_bytes=reading([original.streaming_bytes, model.streaming_bytes]),
        # The tokenized rows are kept in a file, as int32.
        disk_bytes=downloads + 4 * settings.samples * settings.tokens,
    )
