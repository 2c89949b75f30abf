"""The tokenized rows that a lane works on. They are kept in a file, so memory does not grow with their number."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from lalamo import LanguageModel

from launcher.lane import Context

from ..inputs.data import Data
from ..model.forward import Network
from ..model.generation import Prompt, Rollouts, Sampling, fitting_slots
from ..model.loading import vocabulary_digest
from ..model.sequences import READ_ROWS, Sequences, batches
from ..outputs.files import UNFINISHED
from ..runtime.compiled import current_rehearsal
from .tokenizing import Row, RowReader

_FILE = "rows.int32"
# Each row in the file begins with three numbers: its length, its start and its source. Its tokens follow.
_HEADER = 3
_ROLLOUT_SAMPLING = Sampling(top_k=64, temperature=1.0, seed=0)


class Corpus:
    """A file of int32 rows of equal width, which is read a range of rows at a time."""

    def __init__(self, path: Path, tokens: int) -> None:
        self._path, self._width = path, _HEADER + tokens

    def __len__(self) -> int:
        return self._path.stat().st_size // (4 * self._width)

    def __getitem__(self, rows: range) -> Sequences:
        flat = np.fromfile(self._path, np.int32, len(rows) * self._width, offset=4 * self._width * rows.start)
        table = flat.reshape(-1, self._width)
        return Sequences(table[:, _HEADER:], *table[:, :_HEADER].T)

    def parts(self, rows: range) -> Iterator[Sequences]:
        """The rows, in batches that are small enough to hold in memory."""
        return (self[part] for part in batches(rows, READ_ROWS))

    def prompts(self, samples: range) -> Iterator[Prompt]:
        """The rows among `samples` that the model has yet to answer."""
        for rows in batches(samples, READ_ROWS):
            part = self[rows]
            for row in np.flatnonzero(part.unanswered):
                yield Prompt(rows[row], part.tokens[row, : part.lengths[row]])

    def answer(self, samples: range, model: LanguageModel, network: Network, context: Context) -> None:
        """Has the model answer the prompts among `samples`, and saves the answers for a later attempt to reuse."""
        total, tokens = sum(int(part.unanswered.sum()) for part in self.parts(samples)), self._width - _HEADER
        if not total:
            return
        rollouts = _rollouts(network, len(samples), tokens, context, model.config.generation_config.stop_token_ids)
        answers = rollouts.answers(self.prompts(samples))
        with self._path.open("r+b", buffering=0) as file:
            for _ in context.track("answering prompts", range(total)):
                answer = next(answers)
                prompt = self[range(answer.sample, answer.sample + 1)]
                file.seek(4 * self._width * answer.sample)
                file.write(_row_bytes(answer.tokens, prompt.starts[0], prompt.sources[0], tokens))


def _rollouts(network: Network, samples: int, tokens: int, context: Context, stop_ids: tuple[int, ...]) -> Rollouts:
    slots = min(samples, fitting_slots(network, tokens, context.memory_bytes))
    return Rollouts(network, slots, tokens, _ROLLOUT_SAMPLING, stop_ids, with_targets=False)


def rehearse_answers(network: Network, samples: int, tokens: int) -> None:
    """What `Corpus.answer` does on the devices, for a rehearsal."""
    rehearsal = current_rehearsal()
    assert rehearsal is not None
    _rollouts(network, samples, tokens, rehearsal.context, ()).rehearse()


@contextmanager
def read_corpus(data: Data, model: LanguageModel, samples: int, tokens: int, context: Context) -> Iterator[Corpus]:
    """Tokenizes the first `samples` rows of the data, or all if there are fewer. Prompts are left unanswered.

    Only the first node may write to the output, so each other node works on a private copy of the file.
    """
    with tempfile.TemporaryDirectory() as private:
        path = shared_path = context.output / UNFINISHED / _FILE
        if context.node.index > 0:
            path = Path(private, _FILE)
            if shared_path.exists():
                shutil.copyfile(shared_path, path)
        if not path.exists():
            rows = RowReader(
                data,
                model.token_codec,
                vocabulary_digest(model),
                tokens,
                context.warn,
                table_rows=model.decoder.vocab_size,
                stop_ids=model.config.generation_config.stop_token_ids,
            )
            _write(path, rows.first(samples), tokens)
        yield Corpus(path, tokens)


def _write(path: Path, rows: Iterator[tuple[int, Row]], tokens: int) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for source, (ids, start) in rows:
            file.write(_row_bytes(ids, start, source, tokens))
    partial.replace(path)


def _row_bytes(ids: Sequence[int], start: int, source: int, tokens: int) -> bytes:
    return np.array([len(ids), start, source, *ids, *[0] * (tokens - len(ids))], np.int32).tobytes()
