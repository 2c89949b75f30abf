"""From each sequence's scores to the figures that `eval` reports, for all of the data and for each source."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...model.scoring import Scores
from ...model.standard_error import standard_error


class ScoredRow(NamedTuple):
    scores: Scores
    # The length of the scored tokens' text in UTF-8, and the index of the data source.
    text_bytes: int
    source: int


def summary(rows: Sequence[ScoredRow]) -> dict[str, float]:
    """Figures that need an original are left out without one, and so are standard errors with only one sequence."""
    counts = np.array([len(row.scores.loss) for row in rows])

    def mean_and_error(name: str) -> tuple[float, float | None]:
        sums = np.array([getattr(row.scores, name).sum(dtype=np.float64) for row in rows])
        return float(sums.sum() / counts.sum()), standard_error(sums, counts)

    has_original, figures = rows[0].scores.kl is not None, dict[str, float | None]()
    if has_original:
        figures["kl"], figures["kl_se"] = mean_and_error("kl")
        divergences = np.concatenate([row.scores.kl for row in rows])
        figures["kl_median"], figures["kl_p99"] = np.quantile(divergences, [0.5, 0.99]).tolist()
    loss, error = mean_and_error("loss")
    figures["perplexity"], figures["perplexity_se"] = math.exp(loss), error and math.exp(loss) * error
    if has_original:
        figures["original_perplexity"] = math.exp(mean_and_error("original_loss")[0])
    figures["bits_per_byte"] = loss * int(counts.sum()) / math.log(2) / max(1, sum(row.text_bytes for row in rows))
    if has_original:
        figures["top1_agreement"] = mean_and_error("agreement")[0]
    figures |= {"samples": len(rows), "tokens": int(counts.sum())}
    return {name: value for name, value in figures.items() if value is not None}


def summaries_by_source(rows: Sequence[ScoredRow], sources: Sequence[str]) -> list[dict[str, object]]:
    """A source that gave no row that was scored has no figures."""
    by_source = ([row for row in rows if row.source == index] for index in range(len(sources)))
    return [
        {"source": source, **(summary(own) if own else {"samples": 0})}
        for source, own in zip(sources, by_source, strict=True)
    ]
