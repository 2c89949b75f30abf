"""Turning data sources into a stream of rows of token ids. Every lane tokenizes through this module."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import batched, chain, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from lalamo import ChatCodec

from launcher.lane import LaneError

from ..inputs.data import Data, WeightedSource, describe_data, is_dataset, weighted_sources
from ..inputs.data_checks import holds_openings
from ..inputs.reader import SourceReader
from ..inputs.records import Chat, Document, Opening, PlainText, Tokens
from ..tokens.chats import ChatEncoder
from ..tokens.reading import keep_text_whole
from ..tokens.template import ChatRefused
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

    def __init__(
        self,
        data: Data,
        codec: ChatCodec,
        vocabulary: str,
        tokens: int,
        warn: Callable[[str], None],
        *,
        table_rows: int | None = None,
        stop_ids: Iterable[int] = (),
    ) -> None:
        """`table_rows` is the size of the model's embedding table, if that is not the tokenizer's size."""
        keep_text_whole(codec.tokenizer)
        self._sources, self._codec, self._vocabulary, self._tokens = weighted_sources(data), codec, vocabulary, tokens
        self._data, self._warn = data, warn
        self._table_rows = table_rows or codec.tokenizer.get_vocab_size()
        self._readers = [SourceReader(entry, warn, tokens) for entry in self._sources]
        self._encoder = ChatEncoder(codec, stop_ids)
        self._window_prefix = leading_ids(codec)
        self._chats, self._too_long = 0, 0
        # For each kind of thing that the chat template left out: in how many chats, and where first.
        self._ignored: Counter[str] = Counter()
        self._first_ignored: dict[str, str] = {}

    def first(self, samples: int) -> Iterator[tuple[int, Row]]:
        """Up to `samples` rows, each with the index of its source."""
        count = 0
        for row in islice(self._mixed(), samples):
            count += 1
            yield row
        for reader in self._readers:
            reader.report()
        skipped = (
            f"{self._too_long} prompts of {describe_data(self._data)} leave no room for an answer within "
            f"tokens={self._tokens}, with the chat template. Raise `tokens` to use them."
        )
        if not count:
            nothing = f"{describe_data(self._data)} has no usable text of two tokens or more. Give a longer file."
            raise LaneError(skipped if self._too_long else nothing, key="data")
        if self._too_long:
            self._warn(skipped)
        self._report_on_template()

    def _report_on_template(self) -> None:
        for name, count in self._ignored.items():
            self._warn(
                f"the model's chat template ignores {name} in {count} of {self._chats} chats, so the model does not "
                f"see that. The first is {self._first_ignored[name]}."
            )
        if self._chats and self._encoder.template.mentions("strftime_now"):
            self._warn(
                "the model's chat template reads the clock (strftime_now), so these rows may hold today's date. "
                "A cached result keeps that date, and a run on another day can give other numbers."
            )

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
            # Openings never run out, and are meant to go with other data and not to replace it.
            if all(holds_openings(self._sources[other]) for other in streams):
                return
            source = self._sources[index].source
            self._warn(f"{source} ends after {taken[index]} sequences, so the other sources get its share.")

    def _repeated(self, entry: WeightedSource, reader: SourceReader) -> Iterator[Row]:
        """A source's rows. If its first row is a prompt, its prompts are then used again, as each answer is new."""
        if is_dataset(entry.source):
            yield from self._stored(Dataset(Path(entry.source), self._vocabulary))
            return
        repeats = None
        for row in self._read_source(reader, is_first_pass=True):
            repeats = row.start == len(row.ids) if repeats is None else repeats
            yield row
        while repeats:
            yield from (row for row in self._read_source(reader, is_first_pass=False) if row.start == len(row.ids))

    def _read_source(self, reader: SourceReader, *, is_first_pass: bool) -> Iterator[Row]:
        for document in reader.documents():
            try:
                for row in self._rows(document, is_first_pass=is_first_pass):
                    if problem := self._beyond_table(row):
                        reader.bad_row(document.location, problem)
                    elif row.start < self._tokens:
                        yield row
                    else:
                        self._too_long += is_first_pass
            except ChatRefused as refusal:
                reader.bad_row(document.location, str(refusal))

    def _rows(self, document: Document, *, is_first_pass: bool) -> Iterator[Row]:
        match document.content:
            case PlainText(pieces):
                yield from self._windows(text_ids(pieces, self._codec))
            case str(text):
                yield from self._windows(self._codec.encode_text(text))
            case Opening(text):
                # At least half of the row is left for the model.
                ids = [*self._window_prefix, *self._codec.encode_text(text)][: self._tokens // 2]
                yield Row(ids, len(ids))
            case Tokens(ids, start):
                yield Row(ids[: self._tokens], start)
            case Chat() as chat:
                row = self._chat(chat)
                if is_first_pass:
                    self._chats += 1
                    for name in self._encoder.ignored(chat):
                        self._ignored[name] += 1
                        self._first_ignored.setdefault(name, document.location)
                yield row

    def _beyond_table(self, row: Row) -> str | None:
        """JAX would not fail on such an id, but give a wrong embedding for it."""
        if (largest := max(row.ids, default=0)) < self._table_rows:
            return None
        token = self._codec.tokenizer.id_to_token(largest) if largest < 2**32 else None
        return (
            f"it has the token id {largest}{f' ({token!r})' if token else ''}, and the model's embedding table has "
            f"only {self._table_rows} rows (vocab_size). Remove that token, or resize the model's embeddings."
        )

    def _stored(self, dataset: Dataset) -> Iterator[Row]:
        for index in range(len(dataset)):
            stored = dataset.sequences(range(index, index + 1))
            ids = stored.tokens[0, : min(stored.lengths[0], self._tokens)].tolist()
            # Keep the start below the length, or a row that is cut inside its prompt would count as unanswered.
            yield Row(ids, min(stored.starts[0], len(ids) - 1))

    def _chat(self, chat: Chat) -> Row:
        """The chat as one row. If its prompt is too long, it is cut back to an earlier answer that has room."""
        ids, start = self._encoder.encode(chat)
        for last in range(len(chat.messages) - 2, 0, -1):
            if start >= self._tokens and chat.messages[last]["role"] == "assistant":
                ids, start = self._encoder.encode(replace(chat, messages=chat.messages[: last + 1]))
        if start == 0:
            raise ChatRefused("its prompt has no tokens. Add the user's message.")
        return Row(ids[: self._tokens], start)

    def _windows(self, ids: Iterable[int]) -> Iterator[Row]:
        """Cuts plain text into consecutive rows."""
        prefix = self._window_prefix[: self._tokens - 1]
        for window in batched(ids, self._tokens - len(prefix)):
            if len(prefix) + len(window) > 1:
                yield Row([*prefix, *window], max(1, len(prefix)))


def leading_ids(codec: ChatCodec) -> list[int]:
    """What the tokenizer puts before a text. A model trained with a BOS token predicts badly without one."""
    encoding = codec.tokenizer.encode("a")
    return list(encoding.ids[: len(list(takewhile(bool, encoding.special_tokens_mask)))])
