"""How uncertain a mean over tokens is, given that the tokens of one sequence are not independent."""

import math

import numpy as np


def standard_error(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """The standard error of `sums.sum() / counts.sum()`, from each sequence's sum and its number of tokens.

    This is the usual estimate for a ratio, with the sequences as the samples. One sequence gives none.
    """
    if (sequences := len(sums)) < 2:
        return None
    residuals = sums - counts * (sums.sum() / counts.sum())
    return math.sqrt(sequences / (sequences - 1) * np.square(residuals).sum()) / float(counts.sum())
