"""A model's KL on the validation rows, and whether two such results differ by more than chance."""

from typing import NamedTuple

import numpy as np

from ..model.standard_error import standard_error

# How many standard errors make a difference clear.
_CLEAR = 2


class Validation(NamedTuple):
    """For each row, its summed KL and its number of positions."""

    sums: np.ndarray
    counts: np.ndarray

    @property
    def kl(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    def is_clearly_worse(self, other: "Validation") -> bool:
        """By the differences between the two on each row. With one row, any loss counts, and NaN always does."""
        noise = standard_error(self.sums - other.sums, self.counts) or 0.0
        return not self.kl - other.kl <= _CLEAR * noise
