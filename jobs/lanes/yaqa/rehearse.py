"""Goes through `yaqa.quantize` with shapes in place of arrays. Two batches stand for all of them."""

import math
from collections.abc import Iterator

import numpy as np

from launcher.lane import Rehearsal

from ...data.corpus import rehearse_answers
from ...inputs.data_checks import may_have_prompts
from ...model.forward import Activations
from ...model.loading import rehearsed_model
from ...model.placement import on_devices
from ...model.sequences import placeholder_sequences
from ...runtime.compiled import bytes_per_device, entry_count, rehearsing, size_bytes
from ...runtime.spill import Spill
from ...sketch.layerwise import Batch, LayerwiseSketcher
from ...sketch.recipe import Recipe
from ...sketch.recomputing import blocks_run
from ...sketch.store import placeholder_sketch
from ..quantize.plan import largest_formats, layer_options, quantized_only, rounding_needs
from .budget import Budget
from .groups import new_rounder, paths_by_index, round_in_groups
from .settings import Settings

_REHEARSED_BATCHES = 2


class _RehearsedLevel(Spill[Activations]):
    """With its last batch, it also holds the memory of the batches that the rehearsal leaves out."""

    def __init__(self, rehearsal: Rehearsal, on_devices: bool, left_out: int) -> None:
        super().__init__(rehearsal.context.output, on_devices)
        self._rehearsal, self._left_out = rehearsal, left_out * on_devices
        self._room: object = None

    def append(self, tree: Activations) -> None:
        super().append(tree)
        if len(self) == _REHEARSED_BATCHES:
            self._room = self._rehearsal.hold((self._left_out, bytes_per_device(tree)), np.uint8)

    def drain(self) -> Iterator[Activations]:
        for tree in super().drain():
            if len(self) == 0:
                self._room = None
            yield tree


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    model, recipe, context = rehearsed_model(settings.model, rehearsal), Recipe.of(vars(settings)), rehearsal.context
    matrices, options = layer_options(settings, model.decoder, lambda _: None)
    formats = largest_formats(options)
    outline, paths = placeholder_sketch(model.decoder, recipe.limits, recipe.precision), paths_by_index(model.decoder)
    rounded = quantized_only(formats)
    wanted = {index for index, each in paths.items() if settings.keep_sketch or rounded.keys() & each}
    with rehearsing(rehearsal):
        budget = Budget.of(settings, model.decoder, outline, context)
        rounder = new_rounder(settings, matrices, rounded, budget, context)
        if may_have_prompts(settings.data):
            rehearse_answers(on_devices(model, context), settings.samples, settings.tokens)
        network, rows = on_devices(model, context, budget_bytes=budget.weight_bytes), budget.batch_rows
        batch_count, sequences = math.ceil(settings.samples / rows), placeholder_sequences(rows, settings.tokens)
        data = [Batch.of(network, sequences, range(rows), rows) for _ in range(min(batch_count, _REHEARSED_BATCHES))]
        level = rehearsal, budget.levels_on_devices, batch_count - len(data)
        sketcher = LayerwiseSketcher(network, data, settings.samples, recipe, lambda: _RehearsedLevel(*level))
        parts = sketcher.sketches(wanted, budget.spare_levels)
        del network, sketcher
        round_in_groups(parts, rounder, rounded, budget.layers_at_once, lambda _: None)

    # Per token, a forward pass takes two operations for each weight, and a layer's sketching as much as two of those
    # and one operation for each byte of its float32 sums.
    blocks, sum_bytes = len(paths) + 1, 4 * entry_count(outline)
    forward_passes = blocks_run(blocks, budget.spare_levels) / (blocks - 1) if budget.spare_levels else 1
    token_flops = 2 * forward_passes * model.parameters + len(recipe.passes) * (4 * model.parameters + sum_bytes)
    rehearsal.needs(flops=settings.samples * settings.tokens * token_flops + rounder.flops(outline))
    rehearsal.needs(**rounding_needs(model, matrices, formats, {}))
    rehearsal.needs(disk_bytes=budget.disk_bytes)
    if settings.keep_sketch:
        # One layer's factors are being written while the next one's arrive.
        rehearsal.needs(host_bytes=2 * budget.layer_bytes, disk_bytes=size_bytes(outline))
