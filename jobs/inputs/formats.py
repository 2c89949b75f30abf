"""How each matrix is stored: the choices by pattern, and what a shape and the uzu engine allow."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Final, Literal

from launcher.lane import LaneError, setting

UNQUANTIZED = 16
ROTATION_BLOCK: Final = 32


@dataclass(frozen=True, kw_only=True)
class Choice:
    match: str = setting("a pattern of layer names, as in `layers.[0-3].*` or `*.down_projection`")
    bits: Literal[4, 8, 16] | None = None
    group_size: Literal[32, 64, 128] | None = None
    symmetric: bool | None = None
    hadamard: bool | None = None


@dataclass(frozen=True)
class Format:
    bits: int
    group_size: int
    # None stands for what uzu takes: zero points at 4 bits, and none at 8.
    symmetric: bool | None
    hadamard: bool

    @property
    def is_symmetric(self) -> bool:
        return self.bits == 8 if self.symmetric is None else self.symmetric


def chosen(name: str, choices: Sequence[Choice]) -> dict[str, Any]:
    """A later choice beats an earlier one."""
    matching = (vars(choice) for choice in choices if fnmatchcase(name, choice.match))
    return {key: value for choice in matching for key, value in choice.items() if key != "match" and value is not None}


def check_patterns(choices: Sequence[Choice], names: Sequence[str]) -> None:
    for choice in choices:
        if not any(fnmatchcase(name, choice.match) for name in names):
            kinds = dict.fromkeys(re.sub(r"\d+", "N", name, count=1) for name in names)
            raise LaneError(f"{choice.match!r} matches no layer. This model has {', '.join(kinds)}.", key="layers")


def check_shape(name: str, outputs: int | None, inputs: int, stored: Format) -> None:
    """`outputs` is None where they are not rotated, or not known."""
    if stored.bits == UNQUANTIZED:
        return
    if inputs % stored.group_size:
        raise LaneError(
            f"{name} has {inputs} inputs, which do not split into groups of {stored.group_size}. "
            "Use a group size that divides it, for all layers or in `layers`.",
            key="group_size",
        )
    if stored.hadamard and outputs is not None and outputs % ROTATION_BLOCK:
        raise LaneError(
            f"{name} has {outputs} outputs, and the rotation needs a multiple of {ROTATION_BLOCK}. "
            "Set it to false, for all layers or in `layers`.",
            key="hadamard",
        )


def uzu_problems(formats: Mapping[str, Format]) -> list[str]:
    """Why the uzu engine could not take these matrices, with the first layer of each kind."""
    problems: dict[str, str] = {}
    for name, stored in formats.items():
        if stored.bits == 8 and not stored.is_symmetric:
            problems.setdefault("has zero points at 8 bits: make it symmetric", name)
        if stored.bits != UNQUANTIZED and ".experts." in name:
            problems.setdefault("holds quantized experts: give `*.experts.*` 16 bits", name)
    return [f"{name} {problem}" for problem, name in problems.items()]


def known_widths(config: Mapping[str, Any]) -> dict[str, int]:
    """The inputs of those layers whose names and shapes a model's config.json states outright."""
    if stack := config.get("decoder_config", {}).get("transformer_config"):
        layers = {
            index: layer.get("hidden_dim") or stack["hidden_dim"]
            for index, layer in enumerate(stack["layer_configs"])
            if "expert_config" not in layer["mlp_config"]
        }
        channels = stack["model_dim"]
    else:
        config = config.get("text_config") or config
        channels, hidden, count = (config.get(key) for key in ("hidden_size", "intermediate_size", "num_hidden_layers"))
        is_plain = not any(value and re.search("expert|block_auto|double_wide", key) for key, value in config.items())
        if not (is_plain and all(isinstance(size, int) for size in (channels, hidden, count))):
            return {}
        layers = dict.fromkeys(range(config["num_hidden_layers"]), hidden)
    return {
        f"layers.{index}.mlp.{name}_projection": width
        for index, hidden in layers.items()
        for name, width in (("up", channels), ("down", hidden))
    }
