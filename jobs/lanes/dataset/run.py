"""Runs the teacher over the data, and stores each batch with its targets as one shard file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from lalamo.utils.sharding import LogicalAxis

from launcher.lane import Context, Metrics, Rehearsal, link_or_copy

from ...data.corpus import Corpus, read_corpus
from ...data.counts import as_metrics, count_tokens
from ...data.dataset import Dataset, shard_path, write_record, write_shard, written_rows
from ...data.fingerprints import fingerprint
from ...inputs.completeness import check_dataset
from ...inputs.data import describe_data, source_folders
from ...inputs.data_checks import may_have_prompts
from ...inputs.models import model_folder
from ...model.forward import Network
from ...model.generation import MOST_WAITING, Answer, Rollouts, Sampling, useful_slots
from ...model.loading import load_model, rehearsed_model, vocabulary_digest
from ...model.placement import on_devices
from ...model.sequences import READ_ROWS, Sequences, batches, placeholder_sequences
from ...model.targets import Targets, teacher_targets
from ...outputs.files import remove_unfinished
from ...outputs.provenance import write_provenance, write_seen
from ...runtime.checkpoint import stoppable
from ...runtime.compiled import rehearsing
from ...runtime.mesh import axis_size, is_on_cpu
from ...runtime.overlap import WriteBehind
from .settings import Settings

# Generating one token reads every weight, and takes about as long as computing this many rows would.
_MEMORY_BOUND_ROWS = 300
# A forward pass over this many tokens keeps a device busy, and a larger one only takes more memory.
_FORWARD_TOKENS = 16384
# A CPU is kept busy by far fewer, and is slowed by every row of padding.
_CPU_FORWARD_TOKENS = 512


def run(settings: Settings, context: Context) -> Metrics:
    model = load_model(settings.model)
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        if len(corpus) < settings.samples:
            source = describe_data(settings.data)
            context.warn(f"{source} gives {len(corpus)} sequences, not the {settings.samples} asked for.")
        network, samples = on_devices(model, context), context.shard.of(len(corpus))
        teacher = _teacher(settings, network, len(samples), context, model.config.generation_config.stop_token_ids)
        _write_shards(teacher, corpus, samples[written_rows(context.output) :], context)
    remove_unfinished(context.output)
    return _finish(settings, context.output, vocabulary_digest(model))


def _teacher(
    settings: Settings, network: Network, samples: int, context: Context, stop_ids: tuple[int, ...]
) -> Rollouts:
    batch_size = max(1, min(settings.largest_batch, samples, useful_slots(network, context.memory_bytes)))
    sampling = Sampling(min(settings.top_k, network.embeddings.vocab_size), settings.temperature, settings.seed)
    return Rollouts(network, batch_size, settings.tokens, sampling, stop_ids)


def _write_shards(teacher: Rollouts, corpus: Corpus, samples: range, context: Context) -> None:
    """Answers run on from one file into the next. Those that a stop interrupts are generated again on resuming."""
    files, writer, shown = batches(samples, teacher.batch_size), WriteBehind(), 0

    def show_progress(position: int) -> None:
        nonlocal shown
        shown = max(shown, done * teacher.tokens + position)
        context.progress("running the teacher", shown, len(files) * teacher.tokens)

    answers = teacher.answers(corpus.prompts(samples), show_progress)
    with stoppable(context) as stop_if_requested:
        try:
            for done, rows in enumerate(files):  # noqa: B007 (`show_progress` reads it)
                show_progress(0)
                path = shard_path(context.output, rows.start)
                writer.start(lambda shard: write_shard(*shard), (path, *_complete(teacher, corpus[rows], answers)))
                stop_if_requested()
        finally:
            writer.wait()


def _complete(teacher: Rollouts, batch: Sequences, answers: Iterator[Answer]) -> tuple[Sequences, Targets]:
    """The batch with its prompts answered, and the targets of all its rows."""
    tokens, lengths = batch.tokens.copy(), batch.lengths.copy()
    shape = *tokens.shape, teacher.sampling.top_k
    targets = Targets(np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(tokens.shape, np.float32))
    for row, answer in zip(np.flatnonzero(batch.unanswered), answers, strict=False):
        lengths[row] = length = len(answer.tokens)
        tokens[row, :length] = answer.tokens
        for array, *runs in zip(targets, *answer.targets, strict=True):
            array[row, : length - 1] = np.concatenate(runs)
    written, size = np.flatnonzero(~batch.unanswered), _forward_rows(teacher)
    for first in range(0, len(written), size):
        rows = written[first : first + size]
        part = Sequences(*(array[rows] for array in vars(batch).values()))
        for array, values in zip(targets, teacher_targets(teacher.network, part, size, shape[-1]), strict=True):
            array[rows] = values
    return replace(batch, tokens=tokens, lengths=lengths), targets


def _forward_rows(teacher: Rollouts) -> int:
    """How many rows that need no answer go through the teacher at once."""
    sharding = teacher.network.sharding
    tokens = _CPU_FORWARD_TOKENS if is_on_cpu(sharding) else _FORWARD_TOKENS
    return min(teacher.batch_size, axis_size(sharding, LogicalAxis.BATCH) * max(1, tokens // teacher.tokens))


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model = rehearsed_model(settings.model, rehearsal)
    samples = max(1, len(rehearsal.context.shard.of(settings.samples)))
    row_bytes, has_prompts = 8 * settings.tokens * (settings.top_k + 1), may_have_prompts(settings.data)
    with rehearsing(rehearsal):
        network = on_devices(model, rehearsal.context)
        teacher = _teacher(settings, network, samples, rehearsal.context, ())
        per_token = 2 * model.parameters * (max(1, _MEMORY_BOUND_ROWS / teacher.batch_size) if has_prompts else 1)
        # One batch is being written and one filled, while answers wait for their turn.
        held_rows = min(2 * samples, (2 + MOST_WAITING * has_prompts) * teacher.batch_size)
        rehearsal.needs(
            flops=samples * settings.tokens * per_token,
            host_bytes=2 * model.stored_bytes + held_rows * row_bytes,
            disk_bytes=samples * row_bytes,
        )
        caches, rows = teacher.rehearse() if has_prompts else None, _forward_rows(teacher)
        teacher_targets(network, placeholder_sequences(rows, settings.tokens), rows, teacher.sampling.top_k)
        del caches


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    for shard in context.track("merging", shards):
        check_dataset(shard)
        for path in Dataset(shard).files:
            link_or_copy(path, context.output / path.name)
    return _finish(settings, context.output, Dataset(shards[0]).vocabulary)


def _finish(settings: Settings, output: Path, vocabulary: str) -> Metrics:
    """Writes the records that describe the shard files in `output`."""
    write_record(output, vocabulary)
    dataset = Dataset(output)
    parts = batches(range(len(dataset)), READ_ROWS)
    counts = count_tokens(settings.data, map(dataset.sequences, parts))
    teacher = [model_folder(settings.model)] if isinstance(settings.model, Path) else []
    write_provenance(output, "qad.dataset", settings, sources=[*teacher, *source_folders(settings.data)], counts=counts)
    write_seen(output, map(fingerprint, map(dataset.sequences, parts)))
    return as_metrics(counts)
