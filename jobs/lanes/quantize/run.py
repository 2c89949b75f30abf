"""Rounds a model's matrices, and saves the model with a list of each layer's format."""

import math
from dataclasses import replace

from launcher.lane import Context, Metrics, Rehearsal

from ...model.loading import load_model, publish_model, rehearsed_model
from ...quant.allotment import allot_bits, allot_size
from ...quant.batching import Rounder
from ...quant.quantizer import Method
from ...quant.sensitivity import Feeding
from ...runtime.checkpoint import stoppable
from ...runtime.compiled import rehearsing
from ...sketch.facts import gradient_positions, output_damping, rehearsed_sketch, sketch_kind
from ...sketch.store import Sketch, inputs_only, load_sketch_of
from .layer_formats import check_sketch
from .plan import ModelPlan, largest_formats, method_of, quantized_only, rounding_needs
from .plan import layer_options as layer_options
from .settings import Settings


def _with_sketch_defaults(settings: Settings) -> Settings:
    """Fills in `method` and `output_damping`, whose defaults depend on the sketch."""
    kind, damping = sketch_kind(settings.sketch) if settings.sketch else None, settings.output_damping
    check_sketch(settings, kind)
    if damping is None:
        damping = output_damping(settings.sketch, settings.damping)
    return replace(settings, method=settings.method or ("ldlq" if kind == "ldlq" else "yaqa"), output_damping=damping)


def _rounding(settings: Settings, sketch: Sketch, context: Context) -> tuple[Sketch, Method]:
    """The part of the sketch that the method uses (none for RTN, input factors for LDLQ), and the rounding options."""
    if settings.method in ("rtn", "ldlq"):
        sketch = inputs_only(sketch) if settings.method == "ldlq" else {}
    return sketch, method_of(settings, settings.output_damping or 0.0, context)


def _feeding(settings: Settings) -> Feeding:
    damping = None if settings.method == "rtn" else settings.damping
    return Feeding(damping, settings.output_damping if settings.method == "yaqa" else None, settings.reorder)


def run(settings: Settings, context: Context) -> Metrics:
    model = load_model(settings.model)
    matrices, options = layer_options(settings, model.decoder, context.warn)
    formats = largest_formats(options)
    settings = _with_sketch_defaults(settings)
    sketch, feeding = load_sketch_of(matrices, settings.sketch), _feeding(settings)
    if settings.size_mib is not None:
        formats = allot_size(model.decoder, matrices, options, sketch, settings.candidates, settings.size_mib, feeding)
    elif settings.bits_per_weight is not None:
        formats = allot_bits(matrices, options, sketch, settings.candidates, settings.bits_per_weight, feeding)
    plan = ModelPlan.checked(settings, model.decoder, matrices, formats)
    sketch, method = _rounding(settings, sketch, context)

    rounder = Rounder(matrices, plan.formats, method, settings.batch_size, context)
    done, total = 0, sum(math.prod(matrices[path].shape) for path in plan.formats)
    context.progress("rounding", done, total)
    with stoppable(context) as stop_if_requested:

        def on_batch(weights: int) -> None:
            nonlocal done
            context.progress("rounding", done := done + weights, total)
            stop_if_requested()

        rounder.round(plan.formats, sketch, on_batch)
    sources = settings.model, settings.sketch
    folder = publish_model(
        model, context.output, "quantize", settings, *sources, pending=rounder.results(), grids=plan.grids
    )
    metrics = plan.finish(settings, folder, rounder, gradient_positions(settings.sketch), context)
    return {"method": str(settings.method), **metrics}


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model = rehearsed_model(settings.model, rehearsal)
    matrices, options = layer_options(settings, model.decoder, lambda _: None)
    formats = largest_formats(options)
    sketch = rehearsed_sketch(model.decoder, settings.sketch, rehearsal)
    rehearsal.needs(**rounding_needs(model, matrices, formats, sketch))
    with rehearsing(rehearsal):
        sketch, method = _rounding(settings, sketch, rehearsal.context)
        rounder = Rounder(matrices, quantized_only(formats), method, settings.batch_size, rehearsal.context)
        rehearsal.needs(flops=rounder.flops(sketch))
        rounder.round(formats, sketch, lambda _: None)
