"""From the settings to each layer's number format, and the checks on those formats. Nothing here imports JAX."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.lane import LaneError

from ...formats import FORMAT_KEYS, ROTATION_BLOCK, SUPER_BLOCK, UNQUANTIZED, NumberFormat
from ...targets import (
    DEFAULT_GGUF_TYPE,
    GGUF_EMBEDDING_TYPES,
    GGUF_SUBSTITUTES,
    GGUF_TYPES,
    NATIVE_TARGETS,
    GgufType,
    integer_grid,
)
from .layer_names import matches
from .settings import LayerOverride, RoundingSettings, Settings

# The bits that each size setting chooses among. In a file, codes of any other width take as much room as 4 or 8 bits.
_ALLOTTED_BITS = {"size_mib": (4, 8), "bits_per_weight": (2, 3, 4, 5, 6, 8)}
_ALLOTTED_GROUP_SIZES = (128, 64, 32)


def format_options(settings: RoundingSettings, name: str, outputs: int | None, inputs: int) -> list[NumberFormat]:
    """The formats that a matrix may get, with the largest last. There is only one unless a size is set."""
    if name.startswith("embedding."):
        outputs = None
    if settings.target == "gguf":
        options = _gguf_options(settings, name, inputs)
    elif outputs is None:
        options = [_format(settings, {"bits": settings.embedding_bits})]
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
    if fields["hadamard"] is None:
        fields["hadamard"] = settings.target in NATIVE_TARGETS
    return integer_grid("uzu" if settings.for_uzu else settings.target, **fields)


def _overrides(name: str, entries: Sequence[LayerOverride]) -> dict[str, int]:
    """The fields that the `layers` setting changes for this layer. A later entry wins over an earlier one."""
    matching = (vars(entry) for entry in entries if matches(entry.match, name))
    return {key: entry[key] for entry in matching for key in FORMAT_KEYS if entry[key] is not None}


def _asked_types(settings: RoundingSettings, name: str) -> list[GgufType]:
    """The GGUF types that the settings allow a matrix. There is none if it is to stay as it is."""
    if name.startswith("embedding."):
        return [each for bits, each in GGUF_EMBEDDING_TYPES.items() if bits == settings.embedding_bits]
    for entry in reversed(settings.layers):
        if matches(entry.match, name) and (entry.type or entry.bits):
            return [entry.type] if entry.type else []
    return list(GGUF_TYPES) if settings.size_key else [settings.type or DEFAULT_GGUF_TYPE]


def _gguf_options(settings: RoundingSettings, name: str, inputs: int) -> list[NumberFormat]:
    if not (asked := _asked_types(settings, name)):
        return [NumberFormat(UNQUANTIZED)]
    if inputs % min(grid.block_size for grid in GGUF_TYPES.values()):
        key, fix = ("embedding_bits", "Make it 16") if "embedding." in name else ("layers", "Give it `bits: 16` here")
        raise LaneError(f"{name} has {inputs} inputs, and every GGUF type needs a multiple of 32. {fix}.", key=key)
    usable = {GGUF_SUBSTITUTES.get(each, each) if inputs % SUPER_BLOCK else each for each in asked}
    return [grid for each, grid in GGUF_TYPES.items() if each in usable]


def substitutions(settings: RoundingSettings, inputs: Mapping[str, int]) -> list[str]:
    """Names the matrices that get another GGUF type than was asked for. `inputs` has the length of each one's rows."""
    found: dict[str, None] = {}
    for name, width in inputs.items():
        asked = _asked_types(settings, name) if settings.target == "gguf" else []
        if len(asked) == 1 and asked[0] in GGUF_SUBSTITUTES and width % SUPER_BLOCK:
            kind = re.sub(r"\d+", "N", name, count=1)
            why = f"{asked[0]} needs rows of a multiple of {SUPER_BLOCK}, and these have {width}"
            found[f"{kind} gets {GGUF_SUBSTITUTES[asked[0]]}, since {why}. To choose, set its `type` in `layers`."] = (
                None
            )
    return list(found)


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
        raise LaneError("this needs gradients, and the sketch has none. Calibrate with `sketch: balanced`.", key=key)
