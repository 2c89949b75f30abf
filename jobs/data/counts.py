"""Counting the sequences and tokens that a lane really used, for its log, metrics and provenance."""

from collections.abc import Iterable

import numpy as np

from ..inputs.data import Data, weighted_sources
from ..model.sequences import Sequences
from ..outputs.provenance import JsonObject


def count_tokens(data: Data, parts: Iterable[Sequences]) -> JsonObject:
    """The numbers of sequences and tokens, in total and for each source."""
    sources = [str(entry.source) for entry in weighted_sources(data)]
    totals = np.zeros((len(sources), 2), np.int64)
    for part in parts:
        np.add.at(totals, part.sources, np.column_stack([np.ones_like(part.lengths), part.lengths]))
    return _counts(sources, totals)


def add_counts(counts: list[JsonObject]) -> JsonObject:
    """Adds up the counts of a task's shards."""
    totals = np.sum([[(each["samples"], each["tokens"]) for each in shard["by_source"]] for shard in counts], axis=0)
    return _counts([each["source"] for each in counts[0]["by_source"]], totals)


def _counts(sources: list[str], totals: np.ndarray) -> JsonObject:
    """Prints and returns the counts. `totals` has a row of (sequences, tokens) for each source."""
    by_source = [
        {"source": source, "samples": samples, "tokens": tokens}
        for source, (samples, tokens) in zip(sources, totals.tolist(), strict=True)
    ]
    for each in by_source:
        print("{samples} sequences and {tokens} tokens from {source}".format(**each))
    samples, tokens = totals.sum(0).tolist()
    return {"samples": samples, "tokens": tokens, "by_source": by_source}


def as_metrics(counts: JsonObject) -> dict[str, int]:
    return {name: counts[name] for name in ("samples", "tokens")}
