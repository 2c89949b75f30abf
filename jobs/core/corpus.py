"""A lane's rows of tokens, kept in a file so that memory does not grow with them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from lalamo import LanguageModel

from launcher.lane import Context

from ..inputs.data import Data
from .files import UNFINISHED
from .forward import Network
from .hollow import hollow_sequences
from .model import vocabulary_digest
from .sequences import READ_ROWS, Sequences, batches
from .teacher import Sampling, roll_out
from .tokenizing import Row, Rows

_FILE = "rows.int32"
# Before a row's tokens come its length, its start and its source.
_HEADER = 3
_ROLLOUT_BATCH = 32
_ROLLOUT_SAMPLING = Sampling(top_k=64, temperature=1.0, seed=0)


class Corpus:
    def __init__(self, path: Path, tokens: int) -> None:
        self._path, self._width = path, _HEADER + tokens

    def __len__(self) -> int:
        return self._path.stat().st_size // (4 * self._width)

    def __getitem__(self, rows: range) -> Sequences:
        flat = np.fromfile(self._path, np.int32, len(rows) * self._width, offset=4 * self._width * rows.start)
        table = flat.reshape(-1, self._width)
        return Sequences(table[:, _HEADER:], *table[:, :_HEADER].T)

    def parts(self, rows: range) -> Iterator[Sequences]:
        return (self[part] for part in batches(rows, READ_ROWS))

    def answer(self, samples: range, model: LanguageModel, network: Network, context: Context) -> None:
        """Has the model answer the prompts among `samples`. A later attempt finds the answers there."""
        batch_size = min(_ROLLOUT_BATCH, len(samples))
        stop_ids = model.config.generation_config.stop_token_ids
        waiting = [rows for rows in batches(samples, batch_size) if self[rows].unanswered.any()]
        for rows in context.track("answering prompts", waiting) if waiting else ():
            done, _ = roll_out(network, self[rows], rows, batch_size, _ROLLOUT_SAMPLING, stop_ids, lambda _: None)
            with self._path.open("r+b", buffering=0) as file:
                file.seek(4 * self._width * rows.start)
                file.write(np.column_stack([done.lengths, done.starts, done.sources, done.tokens]).tobytes())


def rehearse_answers(network: Network, samples: int, tokens: int) -> None:
    rows = min(_ROLLOUT_BATCH, samples)
    roll_out(network, hollow_sequences(rows, tokens), range(rows), rows, _ROLLOUT_SAMPLING, (1,), lambda _: None)


@contextmanager
def read_corpus(data: Data, model: LanguageModel, samples: int, tokens: int, context: Context) -> Iterator[Corpus]:
    """The first `samples` rows, or as many as there are. Prompts are still unanswered."""
    with tempfile.TemporaryDirectory() as private:
        path = kept = context.output / UNFINISHED / _FILE
        if context.node.index > 0:
            path = Path(private, _FILE)
            if kept.exists():
                shutil.copyfile(kept, path)
        if not path.exists():
            rows = Rows(data, model.token_codec, vocabulary_digest(model), tokens, context.warn)
            _write(path, rows.first(samples), tokens)
        yield Corpus(path, tokens)


def _write(path: Path, rows: Iterator[tuple[int, Row]], tokens: int) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for source, (ids, start) in rows:
            file.write(np.array([len(ids), start, source, *ids, *[0] * (tokens - len(ids))], np.int32).tobytes())
    partial.replace(path)
