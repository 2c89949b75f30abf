"""Turning a data file into rows of token ids. Every lane tokenizes through here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from lalamo import AssistantMessage, ChatCodec, Message, SystemMessage, UserMessage

from launcher.lane import LaneError

from ..inputs.text import Chat, Turn, is_json_lines, read_records, read_text


@dataclass(frozen=True)
class Sequences:
    """Rows padded on the right. `starts` is where a row's own text begins, after its prompt or first token."""

    tokens: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | range | np.ndarray) -> Self:
        return type(self)(self.tokens[rows], self.lengths[rows], self.starts[rows])

    @property
    def unanswered(self) -> np.ndarray:
        """The rows that are a prompt alone, for the model to continue."""
        return self.starts == self.lengths

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class _Row(NamedTuple):
    ids: list[int]
    start: int


def tokenize(path: Path, codec: ChatCodec, samples: int, tokens: int) -> Sequences:
    """The first `samples` rows of at most `tokens` tokens, or as many as there are.

    Text is cut into consecutive windows. A file of prompts alone is read round again, since each answer is new.
    """
    rows = list(islice(_rows(path, codec, samples, tokens), samples))
    if not rows:
        raise LaneError(f"{path} has no text of two tokens or more. Give a longer file.")
    if all(row.start == len(row.ids) for row in rows):
        rows = list(islice(cycle(rows), samples))
    padded = np.zeros((len(rows), tokens), np.int32)
    for index, row in enumerate(rows):
        padded[index, : len(row.ids)] = row.ids
    lengths, starts = np.array([(len(row.ids), row.start) for row in rows], np.int32).T
    return Sequences(padded, lengths, starts)


def _rows(path: Path, codec: ChatCodec, samples: int, tokens: int) -> Iterator[_Row]:
    if not is_json_lines(path):
        yield from _windows(_leading_ids(path, codec, samples * tokens), codec, tokens)
        return
    for number, record in enumerate(read_records(path), start=1):
        if not isinstance(record, Chat):
            yield from _windows(codec.encode_text(record), codec, tokens)
            continue
        prompt = codec.encode_request(map(_message, record.prompt))
        if not 0 < len(prompt) < tokens:
            raise LaneError(
                f"record {number} of {path} has a prompt of {len(prompt)} tokens with the chat template, which leaves "
                f"no answer within tokens={tokens}. Raise `tokens`, or change the prompt."
            )
        answer = [] if record.answer is None else codec.encode_text(record.answer + (codec.config.eos_token or ""))
        yield _Row((prompt + answer)[:tokens], len(prompt))


def _leading_ids(path: Path, codec: ChatCodec, count: int) -> list[int]:
    """The first `count` tokens of the file, without reading it all. The margin keeps them clear of the cut."""
    characters = 8 * count + 4096
    while True:
        text = read_text(path, characters)
        ids = codec.encode_text(text)
        if len(text) < characters or len(ids) > count + 256:
            return ids[:count]
        characters *= 2


def _windows(ids: list[int], codec: ChatCodec, tokens: int) -> Iterator[_Row]:
    # A model trained with a BOS token predicts badly without one, so each window gets it if the tokenizer adds it.
    bos = codec.tokenizer.token_to_id(codec.config.bos_token or "")
    prefix = [bos] if bos is not None and codec.tokenizer.encode("").ids[:1] == [bos] else []
    step = tokens - len(prefix)
    for offset in range(0, len(ids), step):
        window = prefix + ids[offset : offset + step]
        if len(window) > 1:
            yield _Row(window, 1)


def _message(turn: Turn) -> Message:
    if turn.role == "assistant":
        return AssistantMessage(chain_of_thought=None, response=turn.content)
    return SystemMessage(turn.content) if turn.role == "system" else UserMessage(turn.content)
