"""The `yaqa.calibrate` lane."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from launcher.lane import Context, Lane, LaneError, Metrics, Rehearsal, Shard, halvings, setting

from .inputs import PACKAGES, SKETCH_FOLDER
from .inputs.data import DATA_HELP, Data, check_amount, check_data, described, folders, may_have_prompts
from .inputs.models import MODEL_HELP, ModelSource, pin_model, rehearsed_model, require_weights

if TYPE_CHECKING:
    from .core.corpus import Corpus
    from .core.forward import Network
    from .core.sketch_store import Sketch

_MOST_GROUPS = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    data: Data = setting(DATA_HELP, "builtin:prompts")
    samples: int = setting("sequences to calibrate on; fewer in the data is an error", 128, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 256, minimum=2)
    sketch: Literal["b", "a", "ldlq"] = setting("YAQA's Sketch B or A, or the inputs alone, for LDLQ", "b")
    passes: int = setting("readings of the data, for Sketch A", 3, minimum=2)
    labels: Literal["signs", "sampled"] = setting("random signs on the whole softmax, or a draw from it", "signs")
    widest_output: int | None = setting("a matrix with more outputs gets no output factor", None, minimum=0)
    batch_size: int = setting("sequences in a step; it changes memory and speed only", 4, minimum=1)
    layer_groups: Literal["auto"] | int = setting(
        "the layers go in this many groups, each with its passes", 1, minimum=1
    )
    checkpoint_seconds: float = setting("time between checkpoints; a task told to stop also saves one", 300, minimum=0)
    seed: int = setting("for the labels", 0, minimum=0, maximum=2**31 - 1)

    @property
    def widest(self) -> float:
        return 0 if self.sketch == "ldlq" else math.inf if self.widest_output is None else self.widest_output

    @property
    def least_groups(self) -> int:
        return 1 if self.layer_groups == "auto" else self.layer_groups


def prepare(settings: Settings) -> Settings:
    data = check_data(settings.data, "data", settings.samples)
    check_amount(data, settings.samples, settings.tokens)
    return replace(settings, model=pin_model(settings.model, "model"), data=data)


def ladder(settings: Settings) -> dict[str, list[int]]:
    least = settings.least_groups
    more = [groups for groups in reversed(halvings(_MOST_GROUPS)) if groups > least]
    return {"batch_size": halvings(min(settings.batch_size, settings.samples)), "layer_groups": [least, *more]}


def _groups(settings: Settings, network: "Network") -> list[range]:
    layers = len(network.blocks) - 1
    count = min(settings.least_groups, layers)
    return [Shard(index, count).of(layers) for index in range(count)]


def run(settings: Settings, context: Context) -> Metrics:
    from .core.corpus import read_corpus
    from .core.counts import count
    from .core.files import UNFINISHED
    from .core.model import load_model, on_devices
    from .core.nodes import leave_nodes
    from .core.provenance import fingerprint, write_seen

    if context.shard.count > settings.samples:
        raise LaneError(f"{settings.samples} samples cannot fill {context.shard.count} shards. Use fewer shards.")
    model = load_model(settings.model)
    with read_corpus(settings.data, model, settings.samples, settings.tokens, context) as corpus:
        if len(corpus) < settings.samples:
            raise LaneError(
                f"{described(settings.data)} gives {len(corpus)} sequences of up to {settings.tokens} tokens, not "
                f"{settings.samples}. Ask for fewer or shorter ones, or give more text.",
                key="samples",
            )
        network, samples = on_devices(model, context), context.shard.of(settings.samples)
        corpus.answer(samples, model, network, context)
        del model
        sketch = _sketch_groups(settings, context, network, corpus, samples)
        if not leave_nodes(context.node, restart_jax=True):
            return {}
        counts = count(settings.data, corpus.parts(samples))
        write_seen(context.output, map(fingerprint, corpus.parts(samples)))
    metrics = _finish(settings, context.output, sketch, counts)
    shutil.rmtree(context.output / UNFINISHED)
    return metrics


def _sketch_groups(
    settings: Settings, context: Context, network: "Network", corpus: "Corpus", samples: range
) -> "Sketch":
    from .core.calibrator import Calibrator, passes_of
    from .core.checkpoint import checkpointing, load_checkpoint
    from .core.files import UNFINISHED
    from .core.mesh import batch_rows
    from .core.sequences import batches
    from .core.sketch_store import load_part, save_part

    groups, passes = _groups(settings, network), passes_of(settings.sketch, settings.passes)
    rows = batch_rows(network.sharding, min(settings.batch_size, len(samples)))
    steps = [(kind, batch) for kind in passes for batch in batches(samples, rows)]
    folder = context.output / UNFINISHED
    sketch: Sketch = {}
    # An attempt that ran out of memory had other groups or batches. Its finished layers still count.
    for part in sorted(folder.glob("group-*.safetensors")):
        sketch |= load_part(part)
    for group, these in enumerate(groups):
        if {network.block_path(index) for index in these} <= {path[:3] for path in sketch}:
            continue
        calibrator = Calibrator(network, these, passes, settings.widest, settings.labels, settings.seed)
        checkpoint, done = folder / f"sums-{these.start}-{these.stop}-by-{rows}.safetensors", 0
        if checkpoint.exists():
            calibrator.state, done = load_checkpoint(checkpoint, calibrator.state)
            print(f"resuming from the checkpoint at step {done}")
        context.progress("calibrating", group * len(steps) + done, len(groups) * len(steps))
        with checkpointing(checkpoint, settings.checkpoint_seconds, context) as after_step:
            for step, (kind, batch) in enumerate(steps[done:], start=done + 1):
                if batch.start == samples.start:
                    calibrator.begin(kind)
                calibrator.add(kind, corpus[batch], batch, rows)
                context.progress("calibrating", group * len(steps) + step, len(groups) * len(steps))
                after_step(calibrator.state, step)
        sketch |= (found := calibrator.sketch(len(samples)))
        del calibrator
        if context.node.index == 0 and these != groups[-1]:
            save_part(found, folder / f"group-{these.start}-{these.stop}.safetensors")
            checkpoint.unlink(missing_ok=True)
    return sketch


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    from .core.calibrator import Calibrator, passes_of
    from .core.corpus import rehearse_answers
    from .core.hollow import hollow_model, hollow_sequences, hollow_sketch, size_bytes
    from .core.mesh import batch_rows
    from .core.model import on_devices
    from .core.steps import rehearsing

    model, passes = (
        hollow_model(rehearsed_model(settings.model, rehearsal)),
        passes_of(settings.sketch, settings.passes),
    )
    samples = max(1, len(rehearsal.context.shard.of(settings.samples)))
    with rehearsing(rehearsal):
        network = on_devices(model, rehearsal.context)
        groups, sketch = _groups(settings, network), size_bytes(hollow_sketch(model.decoder, settings.widest))
        # A token costs each factor two operations for each entry of its triangle.
        per_token = len(passes) * (len(groups) * (2 if settings.sketch == "ldlq" else 6) * model.parameters + sketch)
        rehearsal.needs(
            flops=samples * settings.tokens * per_token,
            host_bytes=max(2 * model.stored_bytes, 2 * sketch),
            disk_bytes=2 * sketch,
        )
        if may_have_prompts(settings.data):
            rehearse_answers(network, samples, settings.tokens)
        rows = batch_rows(network.sharding, min(settings.batch_size, samples))
        # The first group keeps the most activations, and none has more sums than the last.
        for these in dict.fromkeys([groups[0], groups[-1]]):
            calibrator = Calibrator(network, these, passes, settings.widest, settings.labels, settings.seed)
            for kind in dict.fromkeys(passes):
                calibrator.begin(kind)
                calibrator.add(kind, hollow_sequences(rows, settings.tokens), range(rows), rows)
            del calibrator


def merge(settings: Settings, shards: Sequence[Path], context: Context) -> Metrics:
    from .core.counts import add_counts
    from .core.provenance import read_provenance, read_seen, write_seen
    from .core.sketch_store import add_sketch, load_sketch

    counts = [(read_provenance(shard) or {})["counts"] for shard in shards]
    total: Sketch = {}
    for shard, its in zip(context.track("merging", shards), counts, strict=True):
        add_sketch(total, load_sketch(shard / SKETCH_FOLDER), its["samples"] / settings.samples)
    write_seen(context.output, map(read_seen, shards))
    return _finish(settings, context.output, total, add_counts(counts))


def _finish(settings: Settings, output: Path, sketch: "Sketch", counts: dict[str, Any]) -> Metrics:
    from .core.counts import as_metrics
    from .core.provenance import write_provenance
    from .core.sketch_store import save_sketch

    save_sketch(sketch, output / SKETCH_FOLDER)
    write_provenance(output, "yaqa.calibrate", settings, sources=folders(settings.data), counts=counts)
    return as_metrics(counts)


LANE = Lane(
    summary="Sketch each layer's Fisher matrix into `sketch/`, for YAQA or LDLQ",
    settings=Settings,
    prepare=prepare,
    require=require_weights,
    run=run,
    rehearse=rehearse,
    ladder=ladder,
    merge=merge,
    spans_nodes=True,
    packages=PACKAGES,
)
