"""Sketches a few layers at a time, and rounds them while their factors are still on the devices.

An attempt that is interrupted keeps the matrices that it has rounded. The next one only passes through their layers.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from launcher.lane import Context, Metrics

from ...data.corpus import Corpus, read_corpus
from ...data.counts import as_metrics, count_tokens
from ...data.fingerprints import fingerprint
from ...inputs.data import source_folders
from ...model.layers import LayerPath
from ...model.loading import load_model, publish_model
from ...model.placement import on_devices
from ...model.sequences import batches
from ...outputs.files import UNFINISHED
from ...outputs.provenance import JsonObject, write_provenance, write_seen
from ...runtime.mesh import to_host
from ...runtime.overlap import WriteBehind
from ...runtime.spill import Spill
from ...sketch.facts import damping_for, gradient_positions
from ...sketch.layerwise import Batch, LayerwiseSketcher
from ...sketch.recipe import Recipe
from ...sketch.store import SKETCH_FOLDER, Sketch, SketchWriter, placeholder_sketch
from ..calibrate.run import require_samples
from ..calibrate.settings import SketchSettings
from ..quantize.plan import ModelPlan, largest_formats, layer_options
from .budget import Budget
from .groups import new_rounder, paths_by_index, round_in_groups
from .settings import Settings


def run(settings: Settings, context: Context) -> Metrics:
    model, recipe, scratch = load_model(settings.model), Recipe.of(vars(settings)), context.output / UNFINISHED
    matrices, options = layer_options(settings, model.decoder, context.warn)
    plan = ModelPlan.checked(settings, model.decoder, matrices, largest_formats(options))
    outline = placeholder_sketch(model.decoder, recipe.limits, recipe.precision)
    budget, samples = Budget.of(settings, model.decoder, outline, context), range(settings.samples)
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        require_samples(settings, corpus)
        if any(part.unanswered.any() for part in corpus.parts(samples)):
            # Every token of an answer reads all the weights, so for this the model may fill the devices.
            corpus.answer(samples, model, on_devices(model, context), context)
        network, rows = on_devices(model, context, budget_bytes=budget.weight_bytes), budget.batch_rows
        data = [Batch.of(network, corpus[batch], batch, rows) for batch in batches(samples, rows)]
        counts = count_tokens(settings.data, corpus.parts(samples))
        for folder in (scratch, context.output) if settings.keep_sketch else (scratch,):
            _record_calibration(folder, settings, corpus, counts)

    if settings.output_damping is None:
        settings = replace(settings, output_damping=damping_for(counts["tokens"]))
    rounder = new_rounder(settings, matrices, plan.formats, budget, context)
    writer = SketchWriter(context.output / SKETCH_FOLDER, outline) if settings.keep_sketch else None
    if rounded := sum(map(rounder.has, plan.formats)):
        print(f"resuming after {rounded} of {len(plan.formats)} matrices")

    def is_finished(path: LayerPath) -> bool:
        return rounder.has(path) and (writer is None or writer.has(path))

    paths = paths_by_index(model.decoder)
    wanted = {index for index, each in paths.items() if not all(map(is_finished, each))}
    done = 2 * (len(paths) - len(wanted))

    def on_done(parts: int) -> None:
        nonlocal done
        context.progress("quantizing", done := done + parts, 2 * len(paths))

    on_done(0)
    new_level = partial(Spill, scratch, budget.levels_on_devices)
    parts = LayerwiseSketcher(network, data, settings.samples, recipe, new_level).sketches(wanted, budget.spare_levels)
    del network, data
    round_in_groups(_saved(parts, writer) if writer else parts, rounder, plan.formats, budget.layers_at_once, on_done)
    if writer:
        writer.finish()
    sources = settings.model, scratch
    folder = publish_model(
        model, context.output, "yaqa.quantize", settings, *sources, pending=rounder.results(), grids=plan.grids
    )
    method = "ldlq" if settings.sketch == "ldlq" else "yaqa"
    metrics = plan.finish(settings, folder, rounder, gradient_positions(scratch), context)
    return {"method": method, **as_metrics(counts), **metrics}


def _record_calibration(folder: Path, settings: Settings, corpus: Corpus, counts: JsonObject) -> None:
    """Describes the sketch as `yaqa.calibrate` does, for the model's provenance and for the steps that read it."""
    sketching = SketchSettings(**{field.name: getattr(settings, field.name) for field in fields(SketchSettings)})
    write_provenance(folder, "yaqa.calibrate", sketching, sources=source_folders(settings.data), counts=counts)
    write_seen(folder, map(fingerprint, corpus.parts(range(settings.samples))))


def _saved(parts: Iterator[Sketch], writer: SketchWriter) -> Iterator[Sketch]:
    """Passes the parts on, and writes each to disk meanwhile."""
    writes = WriteBehind()
    for part in parts:
        writes.start(writer.write, to_host(part))
        yield part
        del part
    writes.wait()
