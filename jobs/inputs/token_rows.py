"""Rows that are already tokenized: `input_ids`, with the masks that trainers store beside them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from .messages import from_json
from .records import BadRow, Tokens

_SCORING_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_KEYS = ("input_ids", "attention_mask", "labels", *_SCORING_MASKS)
_IGNORED_LABEL = -100


def parse_tokens(take: Callable[[str], Any], notes: set[str]) -> Tokens:
    """`take` gives a key's value. Padding is removed, and the last unbroken run of labelled tokens is scored."""
    ids = _integers(take("input_ids"), "input_ids")

    def per_token(key: str, default: list[int]) -> list[int]:
        values = default if (value := take(key)) is None else _integers(value, key)
        if len(values) != len(ids):
            raise BadRow(f'"{key}" has {len(values)} values for {len(ids)} "input_ids". Give one for each.')
        return values

    real = [at for at, value in enumerate(per_token("attention_mask", [1] * len(ids))) if value]
    if real and real[-1] - real[0] >= len(real):
        raise BadRow('"attention_mask" has a gap. Only padding at either end can be masked.')
    if any(ids[at] < 0 for at in real):
        raise BadRow('"input_ids" has a negative id. Mask tokens in "labels" instead.')
    labels, masks = per_token("labels", ids), [per_token(key, [1] * len(ids)) for key in _SCORING_MASKS]
    scored = [at for at in real[1:] if labels[at] != _IGNORED_LABEL and all(mask[at] for mask in masks)]
    if not scored:
        raise BadRow("it has no token to score after its first. Give two tokens or more, not all masked.")
    if any(labels[at] != ids[at] for at in scored):
        raise BadRow(f'each of "labels" must be its token\'s own id, not shifted, or {_IGNORED_LABEL}.')
    start = max((at for before, at in pairwise(scored) if at > before + 1), default=scored[0])
    if start != scored[0]:
        notes.add("where labels mark several answers in a row of input_ids, only the last is scored.")
    return Tokens(ids[real[0] : scored[-1] + 1], start - real[0])


def _integers(value: object, key: str) -> list[int]:
    values = from_json(value, f'"{key}"')
    if not isinstance(values, list) or not all(isinstance(each, int) for each in values):
        raise BadRow(f'"{key}" must be a list of integers, one for each token.')
    return values
