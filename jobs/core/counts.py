"""How much data a lane really used."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..inputs.data import Data, shares
from .sequences import Sequences


def count(data: Data, parts: Iterable[Sequences]) -> dict[str, Any]:
    """The real numbers of sequences and tokens, in all and from each source."""
    sources = [str(share.source) for share in shares(data)]
    totals = np.zeros((len(sources), 2), np.int64)
    for part in parts:
        np.add.at(totals, part.sources, np.column_stack([np.ones_like(part.lengths), part.lengths]))
    return _counts(sources, totals)


def add_counts(counts: list[dict[str, Any]]) -> dict[str, Any]:
    totals = np.sum([[(each["samples"], each["tokens"]) for each in one["by_source"]] for one in counts], axis=0)
    return _counts([each["source"] for each in counts[0]["by_source"]], totals)


def _counts(sources: list[str], totals: np.ndarray) -> dict[str, Any]:
    by_source = [
        {"source": source, "samples": samples, "tokens": tokens}
        for source, (samples, tokens) in zip(sources, totals.tolist(), strict=True)
    ]
    for each in by_source:
        print("{samples} sequences and {tokens} tokens from {source}".format(**each))
    samples, tokens = totals.sum(0).tolist()
    return {"samples": samples, "tokens": tokens, "by_source": by_source}


def as_metrics(counts: dict[str, Any]) -> dict[str, int]:
    return {name: counts[name] for name in ("samples", "tokens")}
