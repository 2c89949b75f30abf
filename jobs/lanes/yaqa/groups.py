"""Rounding layers in groups as their factors arrive. The run and its rehearsal share this."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from lalamo.modules import Decoder

from launcher.lane import Context

from ...model.layers import LayerPath, Matrices
from ...quant.batching import Formats, Rounder
from ...sketch.fisher import Factors
from ...sketch.store import Sketch, layer_paths
from ...sketch.symmetric import Triangle
from ..quantize.plan import method_of
from .budget import Budget
from .settings import Settings


def paths_by_index(decoder: Decoder) -> dict[int, list[LayerPath]]:
    """The matrices of each layer, and the head, under the indices that `LayerwiseSketcher` uses."""
    *layers, (*last, head) = layer_paths(decoder)
    return dict(enumerate([*layers, last])) | {len(layers) + 2: [head]}


def new_rounder(settings: Settings, matrices: Matrices, formats: Formats, budget: Budget, context: Context) -> Rounder:
    method = method_of(settings, settings.output_damping or 0.0, context)
    return Rounder(matrices, formats, method, None, replace(context, memory_bytes=budget.rounding_bytes))


def round_in_groups(
    parts: Iterator[Sketch], rounder: Rounder, formats: Formats, layers_at_once: int, on_done: Callable[[int], None]
) -> None:
    """Rounds the matrices of each of `parts`, which is a layer's factors or the head's, and then the embedding table.

    `on_done` is told of each part twice: once when it arrives, and once when it is rounded.
    """
    group: dict[LayerPath, Factors[Triangle]] = {}
    head: Sketch = {}
    layers = 0

    def round_group() -> None:
        nonlocal layers
        rounder.round(group, group, lambda _: None)
        on_done(layers)
        group.clear()
        layers = 0

    for part in parts:
        on_done(1)
        if all(map(_is_table, part)):
            head = part
            continue
        group.update(part)
        # Otherwise these factors would stay on the devices while the next layer is sketched.
        del part
        if (layers := layers + 1) == layers_at_once:
            round_group()
    round_group()
    # The tables are the largest matrices, so they wait until the model and its activations have left the devices.
    rounder.round(filter(_is_table, formats), head, lambda _: None)
    on_done(len(head))


def _is_table(path: LayerPath) -> bool:
    return path[0] == ".embedding"
