"""The `yaqa.calibrate` lane."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.lane import Context, Lane, LaneError, Metrics, setting

from .inputs import PACKAGES
from .inputs.models import MODEL_HELP, ModelSource, pin_model
from .inputs.text import DATA_HELP, DataSource, check_data, data_path


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    data: DataSource = setting(DATA_HELP, "builtin:prompts")
    samples: int = setting("sequences to calibrate on; fewer in the data is an error", 128, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 256, minimum=2)
    batch_size: int = setting("sequences in a step; it changes memory and speed only", 4, minimum=1)
    seed: int = setting("for the sampled labels", 0, minimum=0, maximum=2**31 - 1)


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    return replace(settings, model=pin_model(settings.model, "model"), data=data)


def run(settings: Settings, context: Context) -> Metrics:
    import numpy as np

    from .core.data import answered, batches, read_sequences
    from .core.mesh import batch_rows, device_sharding, put_batch
    from .core.model import load_model, place
    from .core.nodes import leave_nodes
    from .core.provenance import fingerprint, write_provenance, write_seen
    from .core.sketch import empty_sums, sketch_step
    from .core.sketch_store import pack, save_sketch

    model, data = load_model(settings.model), data_path(settings.data)
    sequences = read_sequences(data, model, settings.samples, settings.tokens)
    if len(sequences) < settings.samples:
        raise LaneError(
            f"{data} gives {len(sequences)} sequences of up to {settings.tokens} tokens, not {settings.samples}. "
            "Ask for fewer or shorter ones, or give more text.",
            key="samples",
        )
    if context.shard.count > settings.samples:
        raise LaneError(f"{settings.samples} samples cannot fill {context.shard.count} shards. Use fewer shards.")
    sharding = device_sharding(context.parallel)
    decoder = place(model.decoder, sharding)
    samples = context.shard.of(settings.samples)
    sequences = answered(sequences, samples, model, decoder, context)

    rows = batch_rows(sharding, min(settings.batch_size, len(samples)))
    sums = empty_sums(decoder)
    for batch in context.track("calibrating", batches(range(len(samples)), rows)):
        arrays = (sequences.tokens[batch], sequences.lengths[batch], np.array(samples, np.int32)[batch])
        sums = sketch_step(decoder, sums, *(put_batch(sharding, array, rows) for array in arrays), settings.seed)
        next(iter(sums.values())).input.block_until_ready()

    sketch = {path: [pack(total) / len(samples) for total in sums.pop(path)] for path in list(sums)}
    if not leave_nodes(context.node, restart_jax=True):
        return {}
    save_sketch(sketch, context.output)
    counts = {"samples": len(samples), "tokens": int(sequences.lengths.sum())}
    write_provenance(context.output, "yaqa.calibrate", settings, sources=[data], counts=counts)
    write_seen(context.output, fingerprint(sequences))
    return counts


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    from .core.provenance import read_provenance, read_seen, write_provenance, write_seen
    from .core.sketch_store import load_sketch, save_sketch

    total: dict[tuple[str, ...], list] = {}
    counts = {"samples": 0, "tokens": 0}
    for shard in context.track("merging", shards):
        shard_counts = (read_provenance(shard) or {})["counts"]
        counts = {name: count + shard_counts[name] for name, count in counts.items()}
        share = shard_counts["samples"] / settings.samples
        for path, factors in load_sketch(shard).items():
            total[path] = [
                so_far + share * factor for so_far, factor in zip(total.get(path, (0, 0)), factors, strict=True)
            ]
    save_sketch(total, context.output)
    write_provenance(context.output, "yaqa.calibrate", settings, sources=[data_path(settings.data)], counts=counts)
    write_seen(context.output, *map(read_seen, shards))
    return counts


LANE = Lane(
    summary="Sketch each layer's Fisher matrix (YAQA's Sketch B) into `sketch/`",
    settings=Settings,
    prepare=prepare,
    run=run,
    merge=merge,
    spans_nodes=True,
    packages=PACKAGES,
)
