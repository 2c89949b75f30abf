"""From the settings to each layer's number format, and the checks on those formats. Nothing here imports JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.lane import LaneError

from ...formats import FORMAT_KEYS, ROTATION_BLOCK, UNQUANTIZED, NumberFormat
from .layer_names import matches
from .settings import LayerOverride, RoundingSettings, Settings

# The formats that `size_mib` chooses among, from the smallest to the largest.
_ALLOTTED = [{"bits": bits, "group_size": size} for bits in (4, 8) for size in (128, 64, 32)]


def format_options(settings: RoundingSettings, name: str, outputs: int | None, inputs: int) -> list[NumberFormat]:
    """The formats that a matrix may get, with the largest last. There is only one unless `size_mib` is set."""
    if name.startswith("embedding."):
        options, outputs = [_format(settings, {"bits": settings.embedding_bits})], None
    else:
        # lalamo 0.17.0 cannot run rotated experts.
        fixed = _overrides(name, settings.layers) | ({"hadamard": False} if ".experts." in name else {})
        allotted = _ALLOTTED if settings.allots_formats else [{}]
        options = list(dict.fromkeys(_format(settings, each | fixed) for each in allotted))
        options = [option for option in options if inputs % option.group_size == 0] or options
    check_shape(name, outputs, inputs, options[-1])
    return options


def _format(settings: RoundingSettings, overrides: Mapping[str, int]) -> NumberFormat:
    fields: dict[str, Any] = {key: overrides.get(key, getattr(settings, key)) for key in FORMAT_KEYS}
    if fields["symmetric"] is None:
        # The default is what uzu takes: zero points at 4 bits, and none at 8.
        fields["symmetric"] = fields["bits"] == 8
    return NumberFormat(**fields)


def _overrides(name: str, entries: Sequence[LayerOverride]) -> dict[str, int]:
    """The fields that the `layers` setting changes for this layer. A later entry wins over an earlier one."""
    matching = (vars(entry) for entry in entries if matches(entry.match, name))
    return {key: entry[key] for entry in matching for key in FORMAT_KEYS if entry[key] is not None}


def check_shape(name: str, outputs: int | None, inputs: int, format: NumberFormat) -> None:
    """Refuses a format that does not divide the matrix. `outputs` is None if they are not rotated."""
    if format.bits == UNQUANTIZED:
        return
    if inputs % format.group_size:
        raise LaneError(
            f"{name} has {inputs} inputs, which do not split into groups of {format.group_size}. "
            "Use a group size that divides it, for all layers or in `layers`.",
            key="group_size",
        )
    if format.hadamard and outputs is not None and outputs % ROTATION_BLOCK:
        raise LaneError(
            f"{name} has {outputs} outputs, and the rotation needs a multiple of {ROTATION_BLOCK}. "
            "Set it to false, for all layers or in `layers`.",
            key="hadamard",
        )


def check_sketch(settings: Settings, kind: str | None) -> None:
    """Refuses settings that need gradients if the sketch is of the `kind` that has none."""
    for key, needs_gradients in (("method", settings.method == "yaqa"), ("size_mib", settings.size_mib is not None)):
        if needs_gradients and kind == "ldlq":
            raise LaneError("this needs gradients, and the sketch has none. Calibrate with `sketch: b`.", key=key)
