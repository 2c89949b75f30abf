"""The `qad.dataset` lane."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from launcher.lane import Context, Lane, Metrics, Rehearsal, halvings, link_or_copy, setting

from .inputs import PACKAGES
from .inputs.data import DATA_HELP, Data, check_data, described, folders, may_have_prompts
from .inputs.models import MODEL_HELP, ModelSource, model_folder, pin_model, rehearsed_model, require_weights

_ROWS_A_READ = 300


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(f"the teacher: {MODEL_HELP}")
    data: Data = setting(DATA_HELP, "builtin:prompts")
    samples: int = setting("sequences to make; fewer in the data gives a warning", 128, minimum=1)
    tokens: int = setting("tokens in a sequence, at most, its prompt included", 256, minimum=2)
    top_k: int = setting("log-probabilities kept at each position; answers are sampled from these", 64, minimum=1)
    temperature: float = setting("for sampling answers; 0 is greedy", 1.0, minimum=0)
    batch_size: int = setting("sequences in a step, and in a file", 32, minimum=1)
    seed: int = setting("for sampling answers", 0, minimum=0)


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    return replace(settings, model=pin_model(settings.model, "model"), data=data)


def run(settings: Settings, context: Context) -> Metrics:
    from .core.checkpoint import stopping
    from .core.corpus import read_corpus
    from .core.dataset_store import shard_path, write_shard, written_rows
    from .core.files import UNFINISHED
    from .core.model import load_model, on_devices, vocabulary_digest
    from .core.sequences import batches
    from .core.teacher import Sampling, roll_out, score

    model = load_model(settings.model)
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        if len(corpus) < settings.samples:
            context.warn(
                f"{described(settings.data)} gives {len(corpus)} sequences, not the {settings.samples} asked for."
            )
        network, samples = on_devices(model, context), context.shard.of(len(corpus))
        batch_size = max(1, min(settings.batch_size, len(samples)))
        sampling = Sampling(settings.top_k, settings.temperature, settings.seed)
        stop_ids = model.config.generation_config.stop_token_ids
        left = batches(samples[written_rows(context.output) :], batch_size)

        def advance(done: int, position: int) -> None:
            context.progress("running the teacher", done * settings.tokens + position, len(left) * settings.tokens)

        with stopping(context) as stop_if_told:
            for done, rows in enumerate(left):
                advance(done, 0)
                batch = corpus[rows]
                if batch.unanswered.any():
                    batch, targets = roll_out(
                        network, batch, rows, batch_size, sampling, stop_ids, partial(advance, done)
                    )
                else:
                    targets = score(network, batch, batch_size, settings.top_k)
                write_shard(shard_path(context.output, rows.start), batch, targets)
                stop_if_told()
    shutil.rmtree(context.output / UNFINISHED)
    return _finish(settings, context.output, vocabulary_digest(model))


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    from .core.hollow import hollow_model, hollow_sequences
    from .core.model import on_devices
    from .core.steps import rehearsing
    from .core.teacher import Sampling, roll_out, score

    model = hollow_model(rehearsed_model(settings.model, rehearsal))
    samples = max(1, len(rehearsal.context.shard.of(settings.samples)))
    rows, row_bytes = min(settings.batch_size, samples), 8 * settings.tokens * (settings.top_k + 1)
    has_prompts = may_have_prompts(settings.data)
    # Answering reads every weight for each token of a batch, in which time a device could do a few hundred rows.
    per_token = 2 * model.parameters * (max(1, _ROWS_A_READ / rows) if has_prompts else 1)
    rehearsal.needs(
        flops=samples * settings.tokens * per_token,
        host_bytes=2 * model.stored_bytes + 2 * rows * row_bytes,
        disk_bytes=samples * row_bytes,
    )
    with rehearsing(rehearsal):
        network, batch = on_devices(model, rehearsal.context), hollow_sequences(rows, settings.tokens)
        score(network, batch, rows, settings.top_k)
        if has_prompts:
            roll_out(network, batch, range(rows), rows, Sampling(settings.top_k, 0, 0), (1,), lambda _: None)


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    from .core.dataset_store import Dataset, shard_paths

    for shard in context.track("merging", shards):
        for path in shard_paths(shard):
            link_or_copy(path, context.output / path.name)
    return _finish(settings, context.output, Dataset(shards[0]).vocabulary)


def _finish(settings: Settings, output: Path, vocabulary: str) -> Metrics:
    from .core.counts import as_metrics, count
    from .core.dataset_store import Dataset, write_record
    from .core.provenance import fingerprint, write_provenance, write_seen
    from .core.sequences import READ_ROWS, batches

    write_record(output, vocabulary)
    dataset = Dataset(output)
    parts = batches(range(len(dataset)), READ_ROWS)
    counts = count(settings.data, map(dataset.sequences, parts))
    teacher = [model_folder(settings.model)] if isinstance(settings.model, Path) else []
    write_provenance(output, "qad.dataset", settings, sources=[*teacher, *folders(settings.data)], counts=counts)
    write_seen(output, map(fingerprint, map(dataset.sequences, parts)))
    return as_metrics(counts)


LANE = Lane(
    summary="Make QAD data: the teacher's answers to prompts, or given text, with its top-k distribution",
    settings=Settings,
    prepare=prepare,
    require=require_weights,
    run=run,
    rehearse=rehearse,
    ladder=lambda settings: {"batch_size": halvings(min(settings.batch_size, settings.samples))},
    merge=merge,
    packages=PACKAGES,
)
