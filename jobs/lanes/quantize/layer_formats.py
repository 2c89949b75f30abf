"""From the settings to each layer's number format, and the checks on those formats. Nothing here imports JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.lane import LaneError

from ...formats import FORMAT_KEYS, ROTATION_BLOCK, UNQUANTIZED, NumberFormat
from .layer_names import matches
from .settings import LayerOverride, RoundingSettings, Settings

# The bits that each size setting chooses among. In a file, codes of any other width take as much room as 4 or 8 bits.
_ALLOTTED_BITS = {"size_mib": (4, 8), "bits_per_weight": (2, 3, 4, 5, 6, 8)}
_ALLOTTED_GROUP_SIZES = (128, 64, 32)


def format_options(settings: RoundingSettings, name: str, outputs: int | None, inputs: int) -> list[NumberFormat]:
    """The formats that a matrix may get, with the largest last. There is only one unless a size is set."""
    if name.startswith("embedding."):
        options, outputs = [_format(settings, {"bits": settings.embedding_bits})], None
    else:
        # lalamo 0.17.0 cannot run rotated experts.
        fixed = _overrides(name, settings.layers) | ({"hadamard": False} if ".experts." in name else {})
        widths = _ALLOTTED_BITS.get(settings.size_key or "", ())
        allotted = [{"bits": bits, "group_size": size} for bits in widths for size in _ALLOTTED_GROUP_SIZES] or [{}]
        options = list(dict.fromkeys(_format(settings, each | fixed) for each in allotted))
        options = [option for option in options if inputs % option.group_size == 0] or options
    check_shape(name, outputs, inputs, options[-1])
    return options


def _format(settings: RoundingSettings, overrides: Mapping[str, int]) -> NumberFormat:
    fields: dict[str, Any] = {key: overrides.get(key, getattr(settings, key)) for key in FORMAT_KEYS}
    if fields["symmetric"] is None:
        # uzu takes zero points in codes of 4 bits, and none in codes of 8.
        fields["symmetric"] = fields["bits"] == 8 or (settings.for_uzu and fields["bits"] in (5, 6))
    # At 4 and 8 bits, a symmetric grid is lalamo's own, whose scales are positive.
    return NumberFormat(**fields, signed_scales=fields["symmetric"] and fields["bits"] not in (4, 8, UNQUANTIZED))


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
    if kind == "ldlq" and (key := "method" if settings.method == "yaqa" else settings.size_key):
        raise LaneError("this needs gradients, and the sketch has none. Calibrate with `sketch: b`.", key=key)
