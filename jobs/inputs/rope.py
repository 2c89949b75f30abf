"""The rotary embedding that transformers computes for a config, in terms of the kinds that lalamo has."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from .architecture import Rope
from .configs import Config

# A frequency that is divided by this turns its channels by less than float32 can show, at any position.
_STANDSTILL = 1e30


def read_rope(config: Config, layer_type: str, head_size: int, *, allows_partial: bool) -> Rope:
    """`allows_partial` says whether the architecture can rotate only the first channels of a head."""
    given = config["rope_parameters"].get(layer_type, config["rope_parameters"])
    kind, share = given.get("rope_type"), given.get("partial_rotary_factor", 1.0)
    # transformers' other architectures ignore the share if there is no scaling, and fail if there is.
    if share != 1 and not allows_partial and kind not in ("default", "proportional"):
        _refuse(config, f"{config.model_type} cannot have a partial_rotary_factor")
    channels = int(head_size * share) if allows_partial else head_size
    if channels % 2 or not 0 < channels <= head_size:
        _refuse(config, f"its partial_rotary_factor and head_dim leave {channels} channels to rotate in pairs")
    try:
        plain = Rope("default", float(given["rope_theta"]), channels, config.size("max_position_embeddings"), {})
        rope = _scaled(config, plain, given)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        _refuse(config, f"a value in it is missing or wrong ({error})")
    # The gain goes into the scale of the attention scores, which cannot tell rotated channels from the others.
    if rope.gain != 1 and channels < head_size:
        _refuse(config, "lalamo cannot apply this attention_factor to a part of each head")
    return rope


def _refuse(config: Config, why: str) -> NoReturn:
    config.refuse("rope_parameters", f"{why} (older files spell it `rope_scaling` and `rope_theta`)")


def _scaled(config: Config, plain: Rope, given: Mapping[str, Any]) -> Rope:
    match given["rope_type"]:
        case "default":
            return plain
        case "dynamic":
            return replace(plain, changes_when_longer=True)
        case "linear":
            return replace(plain, kind="linear", scaling={"scaling_factor": float(given["factor"])})
        case "llama3":
            scaling = {
                "scaling_factor": float(given["factor"]),
                "original_context_length": int(given["original_max_position_embeddings"]),
                "low_frequency_factor": float(given["low_freq_factor"]),
                "high_frequency_factor": float(given["high_freq_factor"]),
            }
            return replace(plain, kind="llama3", scaling=scaling)
        case "yarn":
            # transformers looks for `truncate` only at the top, even where each layer type has its own parameters.
            return _yarn(plain, given, truncate=bool(config["rope_parameters"].get("truncate", True)))
        case "longrope":
            return _longrope(plain, given)
        case "proportional":
            return _proportional(plain, given)
        case other:
            _refuse(config, f"lalamo has no rope_type {other!r}")


def _yarn(plain: Rope, given: Mapping[str, Any], *, truncate: bool) -> Rope:
    original = int(given["original_max_position_embeddings"])
    factor = float(given["factor"] or plain.longest / original)

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1.0)) + 1.0

    if (wanted := given.get("attention_factor")) is None:
        weights = given.get("mscale"), given.get("mscale_all_dim")
        wanted = magnitude(weights[0]) / magnitude(weights[1]) if weights[0] and weights[1] else magnitude(1.0)
    scaling = {
        "scaling_factor": factor,
        "original_context_length": original,
        "beta_fast": float(given.get("beta_fast") or 32),
        "beta_slow": float(given.get("beta_slow") or 1),
        "truncate": truncate,
    }
    return replace(plain, kind="yarn", scaling=scaling, gain=wanted / (0.1 * math.log(factor) + 1.0))


def _longrope(plain: Rope, given: Mapping[str, Any]) -> Rope:
    """transformers picks the short or long factors by each sequence's length, and lalamo by the model's longest."""
    original = int(given["original_max_position_embeddings"])
    factor = float(given.get("factor") or plain.longest / original)
    factors = {key: tuple(map(float, given[key])) for key in ("short_factor", "long_factor")}
    if any(len(each) != plain.channels // 2 for each in factors.values()):
        raise ValueError(f"short_factor and long_factor need {plain.channels // 2} numbers each")
    if (wanted := given.get("attention_factor")) is not None:
        # lalamo uses the factor only to derive an attention factor of 1 or more, so this is the inverse of that.
        factor = original ** (max(wanted, 1.0) ** 2 - 1)
    return replace(
        plain,
        kind="longrope",
        longest=original,
        scaling={**factors, "original_context_length": original, "scaling_factor": factor},
        gain=1.0 if wanted is None else min(wanted, 1.0),
        changes_when_longer=True,
    )


def _proportional(plain: Rope, given: Mapping[str, Any]) -> Rope:
    """The pairs and frequencies are those of the whole head, and only the fastest turn. LongRoPE can say that."""
    turning = int(given.get("partial_rotary_factor", 1.0) * plain.channels // 2)
    factors = (float(given.get("factor", 1.0)),) * turning + (_STANDSTILL,) * (plain.channels // 2 - turning)
    both = {"short_factor": factors, "long_factor": factors}
    return replace(
        plain, kind="longrope", scaling={**both, "original_context_length": plain.longest, "scaling_factor": 1.0}
    )
