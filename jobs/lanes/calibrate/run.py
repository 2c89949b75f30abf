"""Sketches a model's Fisher matrices on calibration data, one group of layers at a time."""

from collections.abc import Sequence
from pathlib import Path

from launcher.lane import Context, LaneError, Metrics, Rehearsal, Shard

from ...data.corpus import Corpus, read_corpus, rehearse_answers
from ...data.counts import add_counts, as_metrics, count_tokens
from ...data.fingerprints import fingerprint
from ...inputs.data import describe_data, source_folders
from ...inputs.data_checks import may_have_prompts
from ...model.forward import Network
from ...model.loading import load_model, rehearsed_model
from ...model.placement import on_devices
from ...model.sequences import batches, placeholder_sequences
from ...outputs.files import UNFINISHED, remove_unfinished
from ...outputs.provenance import JsonObject, read_seen, require_provenance, write_provenance, write_seen
from ...runtime.checkpoint import checkpointing, load_checkpoint
from ...runtime.compiled import rehearsing, size_bytes
from ...runtime.mesh import batch_rows
from ...runtime.nodes import leave_nodes
from ...sketch import store
from ...sketch.calibrator import Calibrator, sketch_passes
from ...sketch.facts import output_factor_limit
from ...sketch.resuming import SAMPLES_DONE, remaining_groups, remove_finished_sums, saved_sums, sums_file
from ...sketch.store import SKETCH_FOLDER, Sketch, placeholder_sketch
from .settings import Settings


def _groups(settings: Settings, network: Network) -> list[range]:
    """Splits the layers into consecutive groups. Only one group's sums are on the devices at a time."""
    layers = len(network.blocks) - 1
    count = min(settings.least_groups, layers)
    return [Shard(index, count).of(layers) for index in range(count)]


def _calibrator(settings: Settings, network: Network, layers: range) -> Calibrator:
    widest_output = output_factor_limit(settings.sketch, settings.widest_output)
    passes = sketch_passes(settings.sketch, settings.passes)
    return Calibrator(network, layers, passes, widest_output, settings.labels, settings.seed)


def run(settings: Settings, context: Context) -> Metrics:
    if context.shard.count > settings.samples:
        raise LaneError(f"{settings.samples} samples cannot fill {context.shard.count} shards. Use fewer shards.")
    model = load_model(settings.model)
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        if len(corpus) < settings.samples:
            raise LaneError(
                f"{describe_data(settings.data)} gives {len(corpus)} sequences of up to {settings.tokens} tokens, not "
                f"{settings.samples}. Ask for fewer or shorter ones, or give more text.",
                key="samples",
            )
        network, samples = on_devices(model, context), context.shard.of(settings.samples)
        corpus.answer(samples, model, network, context)
        del model
        sketch = _sketch_groups(settings, context, network, corpus, samples)
        if not leave_nodes(context.node, restart_jax=True):
            return {}
        counts = count_tokens(settings.data, corpus.parts(samples))
        write_seen(context.output, map(fingerprint, corpus.parts(samples)))
    metrics = _finish(settings, context.output, sketch, counts)
    remove_unfinished(context.output)
    return metrics


def _sketch_groups(settings: Settings, context: Context, network: Network, corpus: Corpus, samples: range) -> Sketch:
    """Makes all the passes over the data for each group in turn, resuming from whatever an earlier attempt saved."""
    groups, passes = _groups(settings, network), sketch_passes(settings.sketch, settings.passes)
    rows = batch_rows(network.sharding, min(settings.batch_size, len(samples)))
    folder = context.output / UNFINISHED
    sketch: Sketch = {}
    for part in sorted(folder.glob("group-*.safetensors")):
        sketch |= store.load_part(part)
    blocks = {path[:3] for path in sketch}
    finished = {index for index in range(groups[-1].stop) if network.block_path(index) in blocks}
    remaining = remaining_groups(groups, finished, saved_sums(folder, len(samples)))
    # The bar counts batches, and what is done already counts as the batches that it would have taken.
    steps = len(passes) * len(batches(samples, rows))
    skipped = sum(finished.issuperset(layers) for layers in groups)
    total = (skipped + len(remaining)) * steps
    for group, (layers, saved) in enumerate(remaining, start=skipped):
        calibrator, done = _calibrator(settings, network, layers), saved.samples_done if saved else 0
        work = [
            (kind, batch)
            for number, kind in enumerate(passes)
            for batch in batches(samples[max(0, done - number * len(samples)) :], rows)
        ]
        if saved:
            calibrator.state, _ = load_checkpoint(saved.file, calibrator.state)
            print(f"resuming from the checkpoint at step {steps - len(work)}, after {done} samples")
        context.progress("calibrating", first := (group + 1) * steps - len(work), total)
        with checkpointing(sums_file(folder, layers), settings.checkpoint_seconds, context) as save_if_due:
            for step, (kind, batch) in enumerate(work, start=first + 1):
                if batch.start == samples.start:
                    calibrator.begin(kind)
                calibrator.add(kind, corpus[batch], batch, rows)
                done += len(batch)
                context.progress("calibrating", step, total)
                save_if_due(calibrator.state, {SAMPLES_DONE: done})
        sketch |= (factors := calibrator.sketch(len(samples)))
        finished.update(layers)
        del calibrator
        if context.node.index == 0 and layers.stop != groups[-1].stop:
            store.save_part(factors, folder / f"group-{layers.start}-{layers.stop}.safetensors")
            remove_finished_sums(folder, finished)
    return sketch


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model, passes = rehearsed_model(settings.model, rehearsal), sketch_passes(settings.sketch, settings.passes)
    sketch = placeholder_sketch(model.decoder, output_factor_limit(settings.sketch, settings.widest_output))
    samples = max(1, len(rehearsal.context.shard.of(settings.samples)))
    with rehearsing(rehearsal):
        network = on_devices(model, rehearsal.context)
        groups, sketch_bytes = _groups(settings, network), size_bytes(sketch)
        # Per token and pass, the model runs once for each group, and the factors cost about one operation per byte.
        model_flops = len(groups) * (2 if settings.sketch == "ldlq" else 6) * model.parameters
        rehearsal.needs(
            flops=samples * settings.tokens * len(passes) * (model_flops + sketch_bytes),
            host_bytes=max(2 * model.stored_bytes, 2 * sketch_bytes),
            disk_bytes=2 * sketch_bytes,
        )
        if may_have_prompts(settings.data):
            rehearse_answers(network, samples, settings.tokens)
        rows = batch_rows(network.sharding, min(settings.batch_size, samples))
        # Only two groups can be the peak: the first keeps the most activations, and the last has the most sums.
        for layers in dict.fromkeys([groups[0], groups[-1]]):
            calibrator = _calibrator(settings, network, layers)
            for kind in dict.fromkeys(passes):
                calibrator.begin(kind)
                calibrator.add(kind, placeholder_sequences(rows, settings.tokens), range(rows), rows)
            del calibrator


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    """Averages the shards' sketches, weighted by their numbers of samples."""
    counts = [require_provenance(shard)["counts"] for shard in shards]
    total: Sketch = {}
    for shard, shard_counts in zip(context.track("merging", shards), counts, strict=True):
        store.add_sketch(total, store.load_sketch(shard / SKETCH_FOLDER), shard_counts["samples"] / settings.samples)
    write_seen(context.output, map(read_seen, shards))
    return _finish(settings, context.output, total, add_counts(counts))


def _finish(settings: Settings, output: Path, sketch: Sketch, counts: JsonObject) -> Metrics:
    store.save_sketch(sketch, output / SKETCH_FOLDER)
    write_provenance(output, "yaqa.calibrate", settings, sources=source_folders(settings.data), counts=counts)
    return as_metrics(counts)
