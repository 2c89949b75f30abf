"""Runs the teacher over the data, and stores each batch with its targets as one shard file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from launcher.lane import Context, Metrics, Rehearsal, link_or_copy

from ...data.corpus import read_corpus
from ...data.counts import as_metrics, count_tokens
from ...data.dataset import Dataset, shard_path, write_record, write_shard, written_rows
from ...data.fingerprints import fingerprint
from ...inputs.completeness import check_dataset
from ...inputs.data import describe_data, source_folders
from ...inputs.data_checks import may_have_prompts
from ...inputs.models import model_folder
from ...model.generation import Sampling, roll_out, teacher_targets
from ...model.loading import load_model, rehearsed_model, vocabulary_digest
from ...model.placement import on_devices
from ...model.sequences import READ_ROWS, batches, placeholder_sequences
from ...outputs.files import remove_unfinished
from ...outputs.provenance import write_provenance, write_seen
from ...runtime.checkpoint import stoppable
from ...runtime.compiled import rehearsing
from .settings import Settings

# Generating one token reads every weight, and takes about as long as computing this many rows would.
_MEMORY_BOUND_ROWS = 300


def run(settings: Settings, context: Context) -> Metrics:
    model = load_model(settings.model)
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        if len(corpus) < settings.samples:
            source = describe_data(settings.data)
            context.warn(f"{source} gives {len(corpus)} sequences, not the {settings.samples} asked for.")
        network, samples = on_devices(model, context), context.shard.of(len(corpus))
        batch_size = max(1, min(settings.batch_size, len(samples)))
        sampling = Sampling(settings.top_k, settings.temperature, settings.seed)
        stop_ids = model.config.generation_config.stop_token_ids
        remaining = batches(samples[written_rows(context.output) :], batch_size)
        total = len(remaining) * settings.tokens

        def show_progress(done: int, position: int) -> None:
            context.progress("running the teacher", done * settings.tokens + position, total)

        with stoppable(context) as stop_if_requested:
            for done, rows in enumerate(remaining):
                show_progress(done, 0)
                batch = corpus[rows]
                if batch.unanswered.any():
                    on_progress = partial(show_progress, done)
                    batch, targets = roll_out(network, batch, rows, batch_size, sampling, stop_ids, on_progress)
                else:
                    targets = teacher_targets(network, batch, batch_size, settings.top_k)
                write_shard(shard_path(context.output, rows.start), batch, targets)
                stop_if_requested()
    remove_unfinished(context.output)
    return _finish(settings, context.output, vocabulary_digest(model))


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model = rehearsed_model(settings.model, rehearsal)
    samples = max(1, len(rehearsal.context.shard.of(settings.samples)))
    rows, row_bytes = min(settings.batch_size, samples), 8 * settings.tokens * (settings.top_k + 1)
    has_prompts = may_have_prompts(settings.data)
    per_token = 2 * model.parameters * (max(1, _MEMORY_BOUND_ROWS / rows) if has_prompts else 1)
    rehearsal.needs(
        flops=samples * settings.tokens * per_token,
        host_bytes=2 * model.stored_bytes + 2 * rows * row_bytes,
        disk_bytes=samples * row_bytes,
    )
    with rehearsing(rehearsal):
        network, batch = on_devices(model, rehearsal.context), placeholder_sequences(rows, settings.tokens)
        teacher_targets(network, batch, rows, settings.top_k)
        if has_prompts:
            roll_out(network, batch, range(rows), rows, Sampling(settings.top_k, 0, 0), (1,))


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
