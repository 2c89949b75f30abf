"""A batch of token sequences on the host."""

from dataclasses import dataclass

import numpy as np

from ..runtime.compiled import placeholder_array

# How many rows to hold in memory at a time when reading through a whole data set.
READ_ROWS = 256


@dataclass(frozen=True)
class Sequences:
    """Rows of token ids, padded on the right.

    `starts` is the first token of each row that is scored: the one after the prompt, or in plain text the second.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray
    # For each row, the index of the data source that it came from.
    sources: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def unanswered(self) -> np.ndarray:
        """A mask of the rows that hold only a prompt, which the model has yet to answer."""
        return np.asarray(self.starts == self.lengths)


def batches(samples: range, batch_size: int) -> list[range]:
    return [samples[offset : offset + batch_size] for offset in range(0, len(samples), batch_size)]


def placeholder_sequences(rows: int, tokens: int) -> Sequences:
    """A batch for rehearsals, in which every row is a prompt of two tokens."""
    lengths = np.full(rows, 2, np.int32)
    return Sequences(placeholder_array((rows, tokens), np.int32), lengths, lengths, np.zeros_like(lengths))
