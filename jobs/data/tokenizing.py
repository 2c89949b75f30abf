"""Turning data sources into a stream of rows of token ids. Every lane tokenizes through this module."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain, islice
from pathlib import Path
from typing import NamedTuple

from lalamo import AssistantMessage, ChatCodec, Message, SystemMessage, UserMessage

from launcher.lane import LaneError

from ..inputs.data import Data, WeightedSource, describe_data, is_dataset, weighted_sources
from ..inputs.reader import SourceReader
from ..inputs.records import Chat, PlainText, Tokens
from .dataset import Dataset

# Cutting a text can change the tokens near the cut. Those at least this far from it are assumed unchanged.
_MARGIN_TOKENS = 64


class Row(NamedTuple):
    ids: list[int]
    # The first token that is scored: the one after the prompt, or in plain text the second.
    start: int


def text_ids(pieces: Iterable[str], codec: ChatCodec) -> Iterator[int]:
    """The token ids that the joined pieces would get, computed without holding the whole text in memory."""
    text, yielded_up_to = "", 0
    for piece in chain(pieces, [None]):
        text += piece or ""
        encoding = codec.tokenizer.encode(text, add_special_tokens=False)
        offsets = encoding.offsets
        first = next((index for index, (start, _) in enumerate(offsets) if start >= yielded_up_to), len(offsets))
        if piece is None:
            yield from encoding.ids[first:]
            return
        # Cut only between tokens that do not overlap. Several tokens may share a character, and a tokenizer may leave a
        # space out of a token's span.
        cuts = range(len(offsets) - _MARGIN_TOKENS, first + _MARGIN_TOKENS, -1)
        cut = next((at for at in cuts if offsets[at - 1][0] < offsets[at - 1][1] <= offsets[at][0]), None)
        if cut is not None:
            yield from encoding.ids[first:cut]
            kept_from = offsets[cut - _MARGIN_TOKENS][0]
            text, yielded_up_to = text[kept_from:], offsets[cut][0] - kept_from


class RowReader:
    """Reads rows of at most `tokens` tokens. The sources take turns, in proportion to their weights."""

    def __init__(self, data: Data, codec: ChatCodec, vocabulary: str, tokens: int, warn: Callable[[str], None]) -> None:
        self._sources, self._codec, self._vocabulary, self._tokens = weighted_sources(data), codec, vocabulary, tokens
        self._data, self._warn = data, warn
        self._too_long: set[str] = set()
        self._readers = [SourceReader(entry, warn) for entry in self._sources]

    def first(self, samples: int) -> Iterator[tuple[int, Row]]:
        """Up to `samples` rows, each with the index of its source."""
        count = 0
        for row in islice(self._mixed(), samples):
            count += 1
            yield row
        for reader in self._readers:
            reader.report()
        skipped = (
            f"{len(self._too_long)} prompts of {describe_data(self._data)} leave no room for an answer within "
            f"tokens={self._tokens}, with the chat template. Raise `tokens` to use them."
        )
        if not count:
            nothing = f"{describe_data(self._data)} has no text of two tokens or more. Give a longer file."
            raise LaneError(skipped if self._too_long else nothing, key="data")
        if self._too_long:
            self._warn(skipped)

    def _mixed(self) -> Iterator[tuple[int, Row]]:
        streams = dict(enumerate(map(self._repeated, self._sources, self._readers)))
        taken = [0] * len(streams)
        while streams:
            index = min(streams, key=lambda index: (taken[index] + 0.5) / self._sources[index].weight)
            if (row := next(streams[index], None)) is not None:
                taken[index] += 1
                yield index, row
                continue
            del streams[index]
            if streams:
                source = self._sources[index].source
                self._warn(f"{source} ends after {taken[index]} sequences, so the other sources get its share.")

    def _repeated(self, entry: WeightedSource, reader: SourceReader) -> Iterator[Row]:
        """A source's rows. If its first row is a prompt, its prompts are then used again, as each answer is new."""
        repeats = None
        for row in self._read_source(entry, reader):
            repeats = row.start == len(row.ids) if repeats is None else repeats
            yield row
        while repeats:
            yield from (row for row in self._read_source(entry, reader) if row.start == len(row.ids))

    def _read_source(self, entry: WeightedSource, reader: SourceReader) -> Iterator[Row]:
        if is_dataset(entry.source):
            yield from self._stored(Dataset(Path(entry.source), self._vocabulary))
            return
        for document in reader.documents():
            match document.content:
                case PlainText(pieces):
                    yield from self._windows(text_ids(pieces, self._codec))
                case str(text):
                    yield from self._windows(self._codec.encode_text(text))
                case Tokens(ids, start):
                    yield Row(ids[: self._tokens], min(start, self._tokens - 1))
                case Chat() as chat:
                    yield from self._chat(chat, document.location)

    def _stored(self, dataset: Dataset) -> Iterator[Row]:
        for index in range(len(dataset)):
            stored = dataset.sequences(range(index, index + 1))
            ids = stored.tokens[0, : min(stored.lengths[0], self._tokens)].tolist()
            # Keep the start below the length, or a row that is cut inside its prompt would count as unanswered.
            yield Row(ids, min(stored.starts[0], len(ids) - 1))

    def _chat(self, chat: Chat, location: str) -> Iterator[Row]:
        """The chat as one row. If its prompt is too long it is cut back to an earlier answer, or else skipped."""
        turns, answer = chat.messages, None
        if chat.is_answered:
            turns, answer = turns[:-1], turns[-1]["content"]
        while not 0 < len(prompt := self._codec.encode_request(map(_message, turns))) < self._tokens:
            last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
            if last == 0:
                self._too_long.add(location)
                return
            turns, answer = turns[:last], turns[last]["content"]
        ids = [] if answer is None else self._codec.encode_text(answer + (self._codec.config.eos_token or ""))
        yield Row((prompt + ids)[: self._tokens], len(prompt))

    def _windows(self, ids: Iterable[int]) -> Iterator[Row]:
        """Cuts plain text into consecutive rows."""
        # A model trained with a BOS token predicts badly without one, so each window gets it if the tokenizer adds it.
        tokenizer = self._codec.tokenizer
        bos = tokenizer.token_to_id(self._codec.config.bos_token or "")
        prefix = [bos] if bos is not None and tokenizer.encode("").ids[:1] == [bos] else []
        for window in batched(ids, self._tokens - len(prefix)):
            if len(prefix) + len(window) > 1:
                yield Row([*prefix, *window], 1)


def _message(turn: dict[str, str]) -> Message:
    if turn["role"] == "assistant":
        return AssistantMessage(chain_of_thought=None, response=turn["content"])
    return SystemMessage(turn["content"]) if turn["role"] == "system" else UserMessage(turn["content"])
