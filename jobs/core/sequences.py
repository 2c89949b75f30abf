"""Rows of token ids."""

from dataclasses import dataclass

import numpy as np

# Rows to have in memory at once, where all are read.
READ_ROWS = 256


@dataclass(frozen=True)
class Sequences:
    """Rows padded on the right. `starts` is where a row's own text begins, after its prompt or first token."""

    tokens: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray
    # Which of the data's sources each row is from.
    sources: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def unanswered(self) -> np.ndarray:
        """The rows that are a prompt alone, for the model to continue."""
        return self.starts == self.lengths


def batches(samples: range, batch_size: int) -> list[range]:
    return [samples[offset : offset + batch_size] for offset in range(0, len(samples), batch_size)]
