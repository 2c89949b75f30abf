"""Hashes of tokenized text, by which `eval` detects text that a model was calibrated or trained on."""

from collections.abc import Iterable
from enum import Enum, auto

import numpy as np

from ..model.sequences import Sequences

_SPAN_TOKENS = 16
# Only spans whose hash is a multiple of this are kept. That picks the same spans wherever the text was cut into rows.
_SPAN_STRIDE = 4
_OVERLAP_SHARE = 0.25
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Overlap(Enum):
    NONE = auto()
    # A new prompt with an answer that was seen, such as a canned refusal.
    ANSWER = auto()
    # A prompt or a plain text that was seen.
    ROW = auto()


def fingerprint(sequences: Sequences) -> np.ndarray:
    """The distinct hashes of these rows, sorted."""
    return np.unique(np.concatenate([np.append(spans, whole) for whole, spans in _row_fingerprints(sequences)]))


def row_overlaps(sequences: Sequences, seen: np.ndarray) -> list[Overlap]:
    """For each row, whether its prompt is in `seen`, or a good share of its spans are.

    One matching span is not enough, since unrelated texts do share a stock phrase or two.
    """

    def were_seen(hashes: np.ndarray) -> np.ndarray:
        return np.asarray(seen[np.minimum(np.searchsorted(seen, hashes), len(seen) - 1)] == hashes)

    def overlap(whole: np.ndarray, spans: np.ndarray, has_prompt: bool) -> Overlap:
        if were_seen(whole).all():
            return Overlap.ROW
        if were_seen(spans).sum() >= max(2, _OVERLAP_SHARE * len(spans)):
            return Overlap.ANSWER if has_prompt else Overlap.ROW
        return Overlap.NONE

    if not len(seen):
        return [Overlap.NONE] * len(sequences)
    rows = zip(_row_fingerprints(sequences), sequences.starts, strict=True)
    return [overlap(whole, spans, start > 1) for (whole, spans), start in rows]


def _row_fingerprints(sequences: Sequences) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """For each row, one hash of its whole prompt (or whole text, if it has none), and the hashes of its spans."""
    for tokens, length, start in zip(sequences.tokens, sequences.lengths, sequences.starts, strict=True):
        # Every chat opens with the same template, so a prompt is hashed whole, and spans come from the answer.
        whole = _hash_spans(tokens[: start if start > 1 else length], start if start > 1 else length)
        spans = _hash_spans(tokens[start:length], _SPAN_TOKENS)
        yield whole, spans[(spans >> np.uint64(32)) % _SPAN_STRIDE == 0]


def _hash_spans(tokens: np.ndarray, span: int) -> np.ndarray:
    """A polynomial hash of every window of `span` tokens."""
    if len(tokens) < span:
        return np.zeros(0, np.uint64)
    windows = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64) + np.uint64(1), span)
    return windows @ np.cumprod(np.full(span, _MULTIPLIER))
