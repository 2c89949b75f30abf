"""From the settings to each layer's number format, and the checks on those formats. Nothing here imports JAX."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.lane import LaneError

from ...formats import FORMAT_KEYS, ROTATION_BLOCK, SUPER_BLOCK, UNQUANTIZED, NumberFormat
from ...inputs.shapes import LayerConfig
from ...joined import Options, Part, parts_of
from ...targets import (
    DEFAULT_GGUF_TYPE,
    GGUF_EMBEDDING_TYPES,
    GGUF_SUBSTITUTES,
    GGUF_TYPES,
    NATIVE_TARGETS,
    TARGETS_WITH_PARTS,
    GgufType,
    integer_grid,
)
from .layer_names import check_patterns, matches
from .settings import LayerOverride, RoundingSettings, Settings

# The bits that each size setting chooses among. In a file, codes of any other width take as much room as 4 or 8 bits.
_ALLOTTED_BITS = {"size_mib": (4, 8), "bits_per_weight": (2, 3, 4, 5, 6, 8)}
_ALLOTTED_GROUP_SIZES = (128, 64, 32)


def model_options(
    settings: RoundingSettings,
    shapes: Mapping[str, Sequence[int]],
    layers: Sequence[LayerConfig],
    warn: Callable[[str], None],
) -> dict[str, Options]:
    """The options of each matrix in `shapes`, by name. Refuses settings that do not suit the matrices."""
    parts = {name: found for name, shape in shapes.items() if (found := _parts(settings, name, shape[-2], layers))}
    in_decoder = {name: shape[-1] for name, shape in shapes.items() if not name.startswith("embedding.")}
    for warning in (
        *check_patterns(settings.layers, list(in_decoder), parts),
        *substitutions(settings, in_decoder, parts),
    ):
        warn(warning)
    return {
        name: _part_options(settings, name, shape[-1], parts[name])
        if name in parts
        else format_options(settings, name, shape[-2], shape[-1])
        for name, shape in shapes.items()
    }


def _parts(settings: RoundingSettings, name: str, rows: int, layers: Sequence[LayerConfig]) -> list[Part]:
    """The parts of a matrix that the target stores apart."""
    if settings.target not in TARGETS_WITH_PARTS or not name.startswith("layers."):
        return []
    _, index, kind = name.split(".", 2)
    return parts_of(kind, rows, layers[int(index)]["mixer_config"])


def _part_options(settings: RoundingSettings, name: str, inputs: int, parts: Sequence[Part]) -> Options:
    options = {part: format_options(settings, name, part.rows, inputs, part) for part in parts}
    plain = [part for part, each in options.items() if each[-1].bits == UNQUANTIZED]
    if len(plain) == len(parts):
        return options[parts[0]][-1:]
    if plain:
        raise LaneError(
            f"{plain[0].name_in(name)} cannot stay unquantized alone, since lalamo holds it in one matrix with others. "
            f"Give it 8 bits, or give `bits: 16` to all of {name}.",
            key="layers",
        )
    return options


def format_options(
    settings: RoundingSettings, name: str, outputs: int | None, inputs: int, part: Part | None = None
) -> list[NumberFormat]:
    """The formats that a matrix or a part may get, with the largest last. There is only one unless a size is set."""
    if name.startswith("embedding."):
        outputs = None
    if settings.target == "gguf":
        options = _gguf_options(settings, name, inputs, part)
    elif outputs is None:
        options = [_format(settings, {"bits": settings.embedding_bits})]
    else:
        # lalamo 0.17.0 cannot run rotated experts.
        fixed = _overrides(name, part, settings.layers) | ({"hadamard": False} if ".experts." in name else {})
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


def _overrides(name: str, part: Part | None, entries: Sequence[LayerOverride]) -> dict[str, int]:
    """The fields that the `layers` setting changes for this layer. A later entry wins over an earlier one."""
    matching = (vars(entry) for entry in entries if matches(entry.match, name, part))
    return {key: entry[key] for entry in matching for key in FORMAT_KEYS if entry[key] is not None}


def _asked_types(settings: RoundingSettings, name: str, part: Part | None) -> list[GgufType]:
    """The GGUF types that the settings allow a matrix. There is none if it is to stay as it is."""
    if name.startswith("embedding."):
        return [each for bits, each in GGUF_EMBEDDING_TYPES.items() if bits == settings.embedding_bits]
    for entry in reversed(settings.layers):
        if matches(entry.match, name, part) and (entry.type or entry.bits):
            return [entry.type] if entry.type else []
    return list(GGUF_TYPES) if settings.size_key else [settings.type or DEFAULT_GGUF_TYPE]


def _gguf_options(settings: RoundingSettings, name: str, inputs: int, part: Part | None) -> list[NumberFormat]:
    if not (asked := _asked_types(settings, name, part)):
        return [NumberFormat(UNQUANTIZED)]
    if inputs % min(grid.block_size for grid in GGUF_TYPES.values()):
        key, fix = ("embedding_bits", "Make it 16") if "embedding." in name else ("layers", "Give it `bits: 16` here")
        raise LaneError(f"{name} has {inputs} inputs, and every GGUF type needs a multiple of 32. {fix}.", key=key)
    usable = {GGUF_SUBSTITUTES.get(each, each) if inputs % SUPER_BLOCK else each for each in asked}
    return [grid for each, grid in GGUF_TYPES.items() if each in usable]


def substitutions(settings: RoundingSettings, inputs: Mapping[str, int], parts: Mapping[str, list[Part]]) -> list[str]:
    """Names the matrices that get another GGUF type than was asked for. `inputs` has the length of each one's rows."""
    found = []
    for name, width in inputs.items() if settings.target == "gguf" else ():
        asked = {part: _asked_types(settings, name, part) for part in parts.get(name, (None,))}
        are_alike = len(set(map(tuple, asked.values()))) == 1
        for part, types in asked.items():
            if len(types) == 1 and types[0] in GGUF_SUBSTITUTES and width % SUPER_BLOCK:
                kind = re.sub(r"\d+", "N", name if are_alike or not part else part.name_in(name), count=1)
                why = f"{types[0]} needs rows of a multiple of {SUPER_BLOCK}, and these have {width}"
                found.append(
                    f"{kind} gets {GGUF_SUBSTITUTES[types[0]]}, since {why}. To choose, set its `type` in `layers`."
                )
    return list(dict.fromkeys(found))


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
