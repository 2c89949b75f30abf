"""Sketches a model's Fisher matrices on calibration data, one group of layers at a time."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from lalamo.modules import Decoder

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
from ...runtime.compiled import entry_count, rehearsing, size_bytes
from ...runtime.mesh import batch_rows, to_host
from ...runtime.nodes import from_first_node, leave_nodes
from ...runtime.overlap import WriteBehind
from ...sketch import store
from ...sketch.calibrator import Calibrator
from ...sketch.recipe import Recipe
from ...sketch.resuming import (
    SAMPLES_DONE,
    remaining_groups,
    remove_finished_sums,
    saved_sums,
    sums_file,
    was_begun_by_first_release,
)
from ...sketch.store import SKETCH_FOLDER, SketchWriter, layer_paths, placeholder_sketch
from .settings import Settings, SketchSettings

# Sums are kept as panels, which take this much more than the triangle.
_PANEL_SHARE = 1.125


def _groups(settings: Settings, network: Network) -> list[range]:
    """Splits the layers into consecutive groups. Only one group's sums are on the devices at a time."""
    layers = len(network.blocks) - 1
    count = min(settings.least_groups, layers)
    return [Shard(index, count).of(layers) for index in range(count)]


def run(settings: Settings, context: Context) -> Metrics:
    if context.shard.count > settings.samples:
        raise LaneError(f"{settings.samples} samples cannot fill {context.shard.count} shards. Use fewer shards.")
    if was_begun_by_first_release(context.output / UNFINISHED) and settings.sketch == "balanced":
        context.warn("an earlier release began this sketch with its default, `sketch: b`, so it is finished as that.")
        settings = replace(settings, sketch="b")
    model, recipe = load_model(settings.model), Recipe.of(vars(settings))
    writer = SketchWriter(context.output / SKETCH_FOLDER, placeholder_sketch(model.decoder, recipe.limits))
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        require_samples(settings, corpus)
        network, samples = on_devices(model, context), context.shard.of(settings.samples)
        corpus.answer(samples, model, network, context)
        finished = _finished_layers(model.decoder, writer, context)
        _sketch_groups(settings, context, network, corpus, writer, finished)
        if not leave_nodes(context.node):
            return {}
        counts = count_tokens(settings.data, corpus.parts(samples))
        write_seen(context.output, map(fingerprint, corpus.parts(samples)))
    metrics = _finish(settings, context.output, writer, counts)
    remove_unfinished(context.output)
    return metrics


def require_samples(settings: SketchSettings, corpus: Corpus) -> None:
    if len(corpus) < settings.samples:
        raise LaneError(
            f"{describe_data(settings.data)} gives {len(corpus)} sequences of up to {settings.tokens} tokens, not "
            f"{settings.samples}. Ask for fewer or shorter ones, or give more text.",
            key="samples",
        )


def _finished_layers(decoder: Decoder, writer: SketchWriter, context: Context) -> set[int]:
    """The layers whose factors an earlier attempt has written."""
    if context.node.index == 0:
        for part in sorted((context.output / UNFINISHED).glob("group-*.safetensors")):
            writer.write(store.load_released_part(part))
            part.unlink()
    paths = layer_paths(decoder)
    is_finished = from_first_node(np.array([all(map(writer.has, each)) for each in paths]))
    return set(np.flatnonzero(is_finished).tolist())


def _sketch_groups(
    settings: Settings, context: Context, network: Network, corpus: Corpus, writer: SketchWriter, finished: set[int]
) -> None:
    """Makes all the passes over the data for each group in turn, resuming from whatever an earlier attempt saved."""
    groups, recipe, samples = _groups(settings, network), Recipe.of(vars(settings)), context.shard.of(settings.samples)
    passes, rows = recipe.passes, batch_rows(network.sharding, min(settings.batch_size, len(samples)))
    folder = context.output / UNFINISHED
    remaining = remaining_groups(groups, finished, saved_sums(folder, len(samples)))
    # The bar counts batches, and what is done already counts as the batches that it would have taken.
    steps = len(passes) * len(batches(samples, rows))
    skipped = sum(finished.issuperset(layers) for layers in groups)
    total = (skipped + len(remaining)) * steps
    for group, (layers, saved) in enumerate(remaining, start=skipped):
        calibrator, done = Calibrator(network, layers, recipe), saved.samples_done if saved else 0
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
        writes = WriteBehind()
        for part in calibrator.finish(len(samples)):
            factors = to_host(part)
            if context.node.index == 0:
                writes.start(writer.write, factors)
        writes.wait()
        finished.update(layers)
        if context.node.index == 0:
            remove_finished_sums(folder, finished)


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model, recipe = rehearsed_model(settings.model, rehearsal), Recipe.of(vars(settings))
    sketch, passes = placeholder_sketch(model.decoder, recipe.limits, recipe.precision), recipe.passes
    samples = max(1, len(rehearsal.context.shard.of(settings.samples)))
    with rehearsing(rehearsal):
        network = on_devices(model, rehearsal.context)
        groups, sum_bytes = _groups(settings, network), 4 * entry_count(sketch)
        # Per token and pass, the model runs once for each group, and the factors cost about one operation per byte.
        model_flops = len(groups) * (2 if settings.sketch == "ldlq" else 6) * model.parameters
        rehearsal.needs(
            flops=samples * settings.tokens * len(passes) * (model_flops + sum_bytes),
            # A checkpoint holds a group's sums, and passes through the host whole.
            host_bytes=model.streaming_bytes + (checkpoint_bytes := _PANEL_SHARE * sum_bytes / len(groups)),
            disk_bytes=size_bytes(sketch) + 2 * checkpoint_bytes,
        )
        if may_have_prompts(settings.data):
            rehearse_answers(network, samples, settings.tokens)
        rows = batch_rows(network.sharding, min(settings.batch_size, samples))
        # Only two groups can be the peak: the first keeps the most activations, and the last has the most sums.
        for layers in dict.fromkeys([groups[0], groups[-1]]):
            calibrator = Calibrator(network, layers, recipe)
            for kind in dict.fromkeys(passes):
                calibrator.begin(kind)
                calibrator.add(kind, placeholder_sequences(rows, settings.tokens), range(rows), rows)
            for _ in calibrator.finish(samples):
                pass


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    """Averages the shards' sketches, weighted by their numbers of samples."""
    counts = [require_provenance(shard)["counts"] for shard in shards]
    shares = [each["samples"] / settings.samples for each in counts]
    sketches = [store.load_sketch(shard / SKETCH_FOLDER) for shard in shards]
    writer = SketchWriter(context.output / SKETCH_FOLDER, sketches[0].outline)
    for path in context.track("merging", list(sketches[0])):
        writer.write({path: store.weighted_sum(zip(shares, (sketch[path] for sketch in sketches), strict=True))})
    write_seen(context.output, map(read_seen, shards))
    return _finish(settings, context.output, writer, add_counts(counts))


def _finish(settings: Settings, output: Path, writer: SketchWriter, counts: JsonObject) -> Metrics:
    writer.finish()
    write_provenance(output, "yaqa.calibrate", settings, sources=source_folders(settings.data), counts=counts)
    return as_metrics(counts)
