"""Scores a model, alone or against its original, on text that the model has not seen."""

import json
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from lalamo import LanguageModel
from lalamo.utils.sharding import LogicalAxis

from launcher.lane import Context, LaneError, Metrics, Rehearsal

from ...data.corpus import Corpus, read_corpus, rehearse_answers
from ...data.fingerprints import Overlap, row_overlaps
from ...inputs.data import describe_data, weighted_sources
from ...inputs.data_checks import may_have_prompts
from ...inputs.models import model_folder
from ...model.forward import Network, activation_dtype
from ...model.layers import linear_layers
from ...model.loading import AnyModel, load_model, model_grids, rehearsed_as_stored, size_mib, vocabulary_digest
from ...model.placement import device_bytes, on_devices
from ...model.scoring import compare
from ...model.sequences import Sequences, batches, placeholder_sequences
from ...outputs.files import remove_unfinished
from ...outputs.provenance import read_seen, write_provenance
from ...quant.packing import integer_formats
from ...quant.sizes import size_metrics
from ...runtime.compiled import rehearsing
from ...runtime.mesh import axis_size, batch_rows, is_on_cpu
from .answers import answers_side_by_side, greedy_rollouts, prompt_of
from .overlap import USE_OTHER_TEXT, is_real_overlap
from .settings import ANSWERS_FILE, NEEDS_ANSWERS, SOURCES_FILE, Settings
from .summary import ScoredRow, summaries_by_source, summary

# The share of a device's memory that the two models may take and still stay there whole.
_RESIDENT_SHARE = 0.8
# The share for the hidden states of the batches that go through streamed models together.
_HIDDEN_SHARE = 0.125
# How many times longer than the longest row a padded row may be.
_MOST_PADDING = 4
# What the host keeps of each token's scores.
_SCORE_BYTES = 14

# The original, if there is one, and the model.
type _Networks = tuple[Network | None, Network]


def run(settings: Settings, context: Context) -> Metrics:
    model, original = load_model(settings.model), None if settings.original is None else load_model(settings.original)
    # Its tokenizer and chat template read the data.
    reader = original or model
    if vocabulary_digest(model) != vocabulary_digest(reader):
        raise LaneError("the two models have different tokenizers. Give the one this was made from.", key="original")
    seen = read_seen(model_folder(settings.model)) if isinstance(settings.model, Path) else np.zeros(0, np.uint64)
    with read_corpus(settings.data, reader, settings.samples, settings.tokens, context) as corpus:
        samples = range(len(corpus))
        is_unseen = _unseen_rows(corpus, seen, settings, context)
        has_prompts = any(part.unanswered.any() for part in corpus.parts(samples))
        if has_prompts and original is None:
            raise LaneError(NEEDS_ANSWERS, key="data")
        answer = partial(corpus.answer, samples, reader, context=context)
        networks = _place(original, model, context, answer if has_prompts else None)
        rows, layer_errors = _score(networks, corpus, is_unseen, reader, settings, context)
        prompts = [prompt_of(corpus[range(row, row + 1)]) for row in np.flatnonzero(is_unseen)[: settings.answers]]
    remove_unfinished(context.output)
    if not all(np.isfinite(values).all() for row in rows for values in row.scores if values is not None):
        raise LaneError("the logits are not finite. Check the weights of `model`, and of any `original`.")

    figures = summary(rows)
    # Layer 0 is the embedding. The last entry is the final norm, which is left out.
    for layer, error in enumerate(layer_errors[:-1] / figures["tokens"]):
        context.log(layer, error_by_layer=error)
    if len(sources := [str(entry.source) for entry in weighted_sources(settings.data)]) > 1:
        (context.output / SOURCES_FILE).write_text(json.dumps(summaries_by_source(rows, sources), indent=2))
    if prompts:
        context.progress("answering", 0, 0)
        answers = answers_side_by_side(_by_name(networks), prompts, reader, settings.tokens)
        (context.output / ANSWERS_FILE).write_text(json.dumps(answers, indent=2, ensure_ascii=False), encoding="utf-8")
    matrices = linear_layers(model.decoder)
    metrics: Metrics = {
        **figures,
        **size_metrics(size_mib(settings.model), matrices, integer_formats(matrices, model_grids(settings.model))),
        "activations": activation_dtype().name,
        **({} if is_unseen.all() else {"left_out": int((~is_unseen).sum())}),
    }
    scored = [model_folder(settings.model)] if isinstance(settings.model, Path) else []
    write_provenance(context.output, "eval", settings, sources=scored, data=sources, metrics=metrics)
    return metrics


def _score(
    networks: _Networks,
    corpus: Corpus,
    is_unseen: np.ndarray,
    reader: LanguageModel,
    settings: Settings,
    context: Context,
) -> tuple[list[ScoredRow], np.ndarray]:
    """The scores of the unseen rows, and the summed error at each layer."""
    samples, model = range(len(corpus)), networks[1]
    rows = batch_rows(model.sharding, min(settings.batch_size, len(samples)))
    width = _width(model, max(part.lengths.max() for part in corpus.parts(samples)), settings.tokens)
    parts = [part for part in batches(samples, rows) if is_unseen[part].any()]
    scored: list[ScoredRow] = []
    layer_errors = np.zeros(1)
    for group in context.track("scoring", list(batched(parts, _batches_at_once(networks, rows, width, context)))):
        unseen = [Sequences(*(values[is_unseen[part]] for values in astuple(corpus[part]))) for part in group]
        scores, by_layer = compare(*networks, unseen, rows, width)
        layer_errors = layer_errors + by_layer
        sequences = (row for batch in unseen for row in zip(*astuple(batch), strict=True))
        for of_row, (tokens, length, start, source) in zip(scores, sequences, strict=True):
            text = reader.token_codec.tokenizer.decode(tokens[start:length].tolist())
            scored.append(ScoredRow(of_row, len(text.encode()), int(source)))
    return scored, layer_errors


def _by_name(networks: _Networks) -> dict[str, Network]:
    return {name: network for name, network in zip(("original", "model"), networks, strict=True) if network}


def _place(
    original: AnyModel | None, model: AnyModel, context: Context, answer: Callable[[Network], None] | None
) -> _Networks:
    """Both models on the devices, whole if they fit together. `answer` is first given the original, if there is one."""
    size = sum(device_bytes(each, context) for each in (original, model) if each is not None)
    fit_together = context.memory_bytes is None or size <= _RESIDENT_SHARE * context.memory_bytes
    place = (
        partial(on_devices, context=context) if fit_together else partial(on_devices, context=context, budget_bytes=0)
    )
    if original is None:
        return None, place(model)
    if answer is not None and not fit_together:
        # Answering goes through the blocks once for each token, and so has the devices to itself.
        answer(on_devices(original, context))
    networks = place(original), place(model)
    if answer is not None and fit_together:
        answer(networks[0])
    return networks


def _width(network: Network, longest: int, tokens: int) -> int:
    """The tokens to pad rows to. On a card, some padding costs less than compiling what the rehearsal has not."""
    return int(longest) if is_on_cpu(network.sharding) or _MOST_PADDING * longest < tokens else tokens


def _batches_at_once(networks: _Networks, rows: int, width: int, context: Context) -> int:
    """How many batches share one pass through the blocks. Each pass reads a streamed model from disk again."""
    if context.memory_bytes is None or networks[1].is_resident:
        return 1
    channels = 0
    for decoder in (network.embeddings for network in _by_name(networks).values()):
        side_inputs = decoder.per_layer_embedding
        channels += decoder.embedding.model_dim + (side_inputs.token_embedding.shape[-1] if side_inputs else 0)
    device_rows = rows // axis_size(networks[1].sharding, LogicalAxis.BATCH)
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
    sources = [source for source in (settings.original, settings.model) if source is not None]
    models, context = [rehearsed_as_stored(source, rehearsal) for source in sources], rehearsal.context
    with rehearsing(rehearsal):
        answer = partial(rehearse_answers, samples=settings.samples, tokens=settings.tokens)
        original = None if settings.original is None else models[0]
        networks = _place(original, models[-1], context, answer if may_have_prompts(settings.data) else None)
        rows = batch_rows(networks[1].sharding, min(settings.batch_size, settings.samples))
        count = min(_batches_at_once(networks, rows, settings.tokens, context), -(-settings.samples // rows))
        compare(*networks, [placeholder_sequences(rows, settings.tokens)] * count, rows, settings.tokens)
        if settings.answers:
            greedy_rollouts(networks[1], min(settings.answers, settings.samples), settings.tokens).rehearse()
        # Resident models are read one after the other, and streamed ones side by side.
        reading = max if networks[1].is_resident else sum
    downloads = {source: each.stored_bytes for source, each in zip(sources, models, strict=True)}
    rehearsal.needs(
        flops=2 * sum(each.active_parameters for each in models) * settings.samples * settings.tokens,
        host_bytes=reading([each.streaming_bytes for each in models])
        + _SCORE_BYTES * settings.samples * settings.tokens,
        # The tokenized rows are kept in a file, as int32.
        disk_bytes=sum(downloads[source] for source in downloads if isinstance(source, str))
        + 4 * settings.samples * settings.tokens,
    )
