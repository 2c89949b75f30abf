"""Matching the patterns of `layers` against lalamo's layer names and against Hugging Face's."""

import re
from collections.abc import Container, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from launcher.lane import LaneError

from ...formats import FORMAT_KEYS
from ...joined import Part
from .settings import LayerOverride

# What an entry of `layers` can set.
OVERRIDE_KEYS = (*FORMAT_KEYS, "type")

# By the end of lalamo's name, the Hugging Face modules that are joined into that matrix. Each has its spellings.
_HUGGING_FACE_PARTS = {
    "mixer.qkvg_projection": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mixer.out_projection": ["self_attn.o_proj self_attn.out_proj conv.out_proj mixer.out_proj"],
    "mixer.in_projection": ["conv.in_proj mixer.in_proj"],
    "mixer.in_proj": [
        "linear_attn.in_proj_qkvz linear_attn.in_proj_qkv linear_attn.in_proj_z",
        "linear_attn.in_proj_ba linear_attn.in_proj_b linear_attn.in_proj_a",
    ],
    "mixer.out_proj": ["linear_attn.out_proj"],
    "mlp.up_projection": ["mlp.gate_proj feed_forward.w1", "mlp.up_proj feed_forward.w3"],
    "mlp.down_projection": ["mlp.down_proj feed_forward.w2"],
    "mlp.experts.up_projection": [
        "mlp.experts.gate_proj mlp.experts.gate_up_proj",
        "mlp.experts.up_proj mlp.experts.gate_up_proj",
    ],
    "mlp.experts.down_projection": ["mlp.experts.down_proj"],
}
_EMBEDDINGS = ("lm_head", "model.embed_tokens", "embedding.embedding")


def matches(pattern: str, name: str, part: Part | None = None) -> bool:
    """Whether the pattern names this part of a matrix, or, with no part given, any of it."""
    matched = _parts_matched(pattern, name)
    return fnmatchcase(name, pattern) or (matched[part.module] if part else any(matched.values()))


@cache
def _parts_matched(pattern: str, name: str) -> dict[str, bool]:
    """For each Hugging Face module in lalamo's matrix, whether the pattern matches it."""
    layer, kind = (split := name.split(".", 2))[:2], split[-1]
    spellings = (part.split() for part in _HUGGING_FACE_PARTS.get(kind, ()))
    return {names[0]: any(_is_named(pattern, ".".join([*layer, each])) for each in names) for names in spellings}


def _is_named(pattern: str, module: str) -> bool:
    """As in Hugging Face's own tools, a name may leave out its first components, and may end in `.weight`."""
    pattern = pattern.removesuffix(".weight")
    wholes = (f"{prefix}{module}" for prefix in (".model.", ".model.language_model.", ".language_model.model."))
    return any(fnmatchcase(whole, f"*.{pattern}") for whole in wholes)


def check_patterns(entries: Sequence[LayerOverride], names: Sequence[str], in_parts: Container[str] = ()) -> list[str]:
    """Refuses an entry of `layers` that matches no layer.

    It warns of those that name only a part of a joined matrix, unless that is one of those `in_parts`.
    """
    for entry in entries:
        if any(matches(entry.match, name) for name in names):
            continue
        if any(_is_named(entry.match, name) for name in _EMBEDDINGS):
            raise LaneError(f"{entry.match!r} is the embedding or the head. Set `embedding_bits`.", key="layers")
        kinds = dict.fromkeys(re.sub(r"\d+", "N", name, count=1) for name in names)
        raise LaneError(f"{entry.match!r} matches no layer. This model has {', '.join(kinds)}.", key="layers")
    return list(
        dict.fromkeys(warning for name in names if name not in in_parts for warning in _check_joined(entries, name))
    )


def _check_joined(entries: Sequence[LayerOverride], name: str) -> Iterator[str]:
    """A joined matrix has one format, so its parts must not be given different ones."""
    asked: dict[tuple[str, str], object] = {}
    for entry in entries:
        parts = [
            part for part, hit in _parts_matched(entry.match, name).items() if hit or fnmatchcase(name, entry.match)
        ]
        given = {key: value for key in OVERRIDE_KEYS if (value := getattr(entry, key)) is not None}
        asked |= {(key, part): value for key, value in given.items() for part in parts}
    all_parts = list(_parts_matched("", name))
    joined = f"lalamo joins {' and '.join(all_parts)} in one matrix"
    for key in OVERRIDE_KEYS:
        values = [asked[key, part] for part in all_parts if (key, part) in asked]
        if len(set(values)) > 1:
            fix = f"Give them the same `{key}`, as with the pattern '*.{name.rpartition('.')[2]}'."
            raise LaneError(f"{joined}, which for this target has one format. {fix}", key="layers")
        if 0 < len(values) < len(all_parts):
            yield f"{joined}, so what `layers` sets for one of them holds for all."
