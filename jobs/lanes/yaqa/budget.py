"""How `yaqa.quantize` divides a device's memory among weights, activations, factors and rounding."""

import math
from typing import NamedTuple, Self

from lalamo.modules import Decoder
from lalamo.utils.sharding import LogicalAxis

from launcher.lane import Context

from ...model.forward import activation_dtype
from ...runtime.compiled import size_bytes
from ...runtime.mesh import axis_size, batch_rows, device_sharding
from ...sketch.store import Sketch, layer_paths
from .settings import Settings

# These leave room for one batch's pass through a block. A batch of matrices takes half of the share for rounding.
_WEIGHTS_SHARE, _ACTIVATIONS_SHARE, _FACTORS_SHARE, _ROUNDING_SHARE = 0.15, 0.35, 0.12, 0.4
# Where the memory is not known, as on CPU.
_ASSUMED_BYTES = 8 * 2**30
_DISK_BYTES = 16 * 2**30
# The first block's inputs and the gradients. The others are spare.
_FIXED_LEVELS = 2
# With fewer, the time to compute activations again grows quickly.
_LEAST_SPARE_LEVELS = 3


class Budget(NamedTuple):
    """A level is the activations of all samples at one block. Bytes are those of one device."""

    weight_bytes: int | None
    rounding_bytes: int | None
    batch_rows: int
    spare_levels: int
    levels_on_devices: bool
    # The factors of one layer.
    layer_bytes: int
    layers_at_once: int
    disk_bytes: int

    @classmethod
    def of(cls, settings: Settings, decoder: Decoder, outline: Sketch, context: Context) -> Self:
        memory, sharding = context.memory_bytes or _ASSUMED_BYTES, device_sharding(context.parallel)
        rows, layers = batch_rows(sharding, min(settings.batch_size, settings.samples)), layer_paths(decoder)
        tokens = math.ceil(settings.samples / rows) * rows * settings.tokens
        whole_level = tokens * decoder.embedding.model_dim * activation_dtype().itemsize
        level = whole_level // axis_size(sharding, LogicalAxis.BATCH)
        # One for the output of each layer and of the final norm. Without gradients, nothing is visited twice.
        useful = 0 if settings.sketch == "ldlq" else len(layers) + 1
        least = min(useful, _LEAST_SPARE_LEVELS)
        spare = int(_ACTIVATIONS_SHARE * memory) // level - _FIXED_LEVELS
        if not (on_devices := spare >= least and not settings.spill):
            spare = max(least, _DISK_BYTES // whole_level - _FIXED_LEVELS - 1)
        spare = min(spare, useful)

        layer_bytes = max(size_bytes([outline[path] for path in paths]) for paths in layers)
        most = settings.layers_at_once or max(1, int(_FACTORS_SHARE * memory) // layer_bytes)
        return cls(
            weight_bytes=context.memory_bytes and int(_WEIGHTS_SHARE * memory),
            rounding_bytes=context.memory_bytes and int(_ROUNDING_SHARE * memory),
            batch_rows=rows,
            spare_levels=spare,
            levels_on_devices=on_devices,
            layer_bytes=layer_bytes,
            layers_at_once=math.ceil(len(layers) / math.ceil(len(layers) / most)),
            # A level's file is freed only once the level that replaces it is whole.
            disk_bytes=0 if on_devices else (_FIXED_LEVELS + spare + 1) * whole_level,
        )
