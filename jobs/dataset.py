"""The `qad.dataset` lane."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.lane import Context, Lane, Metrics, link_or_copy, setting

from .inputs import PACKAGES
from .inputs.models import MODEL_HELP, ModelSource, model_folder, pin_model
from .inputs.text import DATA_HELP, DataSource, check_data, data_path

_FINGERPRINT_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(f"the teacher: {MODEL_HELP}")
    data: DataSource = setting(DATA_HELP, "builtin:prompts")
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
    from .core.data import batches, read_sequences
    from .core.dataset_store import shard_path, write_shard
    from .core.mesh import device_sharding
    from .core.model import load_model, place, vocabulary_digest
    from .core.teacher import Sampling, roll_out, score

    model, data = load_model(settings.model), data_path(settings.data)
    sequences = read_sequences(data, model, settings.samples, settings.tokens)
    if len(sequences) < settings.samples:
        context.warn(f"{data} gives {len(sequences)} sequences, not the {settings.samples} asked for.")
    decoder = place(model.decoder, device_sharding(context.parallel))
    samples = context.shard.of(len(sequences))
    batch_size = max(1, min(settings.batch_size, len(samples)))
    sampling = Sampling(settings.top_k, settings.temperature, settings.seed)
    stop_ids = model.config.generation_config.stop_token_ids
    remaining = [rows for rows in batches(samples, batch_size) if not shard_path(context.output, rows.start).exists()]
    for done, rows in enumerate(remaining):

        def advance(position: int, done: int = done) -> None:
            context.progress("running the teacher", done * settings.tokens + position, len(remaining) * settings.tokens)

        advance(0)
        batch = sequences[rows]
        if batch.unanswered.any():
            batch, targets = roll_out(decoder, batch, rows, batch_size, sampling, stop_ids, advance)
        else:
            targets = score(decoder, batch, batch_size, settings.top_k)
        write_shard(shard_path(context.output, rows.start), batch, targets)
    return _finish(settings, context.output, vocabulary_digest(model))


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    from .core.dataset_store import Dataset, shard_paths

    for shard in context.track("merging", shards):
        for path in shard_paths(shard):
            link_or_copy(path, context.output / path.name)
    return _finish(settings, context.output, Dataset(shards[0]).vocabulary)


def _finish(settings: Settings, output: Path, vocabulary: str) -> Metrics:
    from .core.data import batches
    from .core.dataset_store import Dataset, write_record
    from .core.provenance import fingerprint, write_provenance, write_seen

    write_record(output, vocabulary)
    dataset = Dataset(output)
    counts = {"samples": len(dataset), "tokens": dataset.token_count}
    sources = [model_folder(source) for source in (settings.model, settings.data) if isinstance(source, Path)]
    write_provenance(output, "qad.dataset", settings, sources=sources, counts=counts)
    write_seen(
        output, *(fingerprint(dataset.sequences(rows)) for rows in batches(range(len(dataset)), _FINGERPRINT_ROWS))
    )
    return counts


LANE = Lane(
    summary="Make QAD data: the teacher's answers to prompts, or given text, with its top-k distribution",
    settings=Settings,
    prepare=prepare,
    run=run,
    merge=merge,
    packages=PACKAGES,
)
