"""Reading the documents of one data source, with its settings for order and for bad rows."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from launcher.lane import LaneError

from .columnar_files import arrow_rows, parquet_rows
from .csv_files import csv_rows
from .data import WeightedSource
from .file_kinds import file_kind
from .folders import name_some, select_files
from .forms import RowParser
from .hub_data import hub_downloads, hub_files_left_out, is_hub_data
from .json_files import json_rows
from .records import BadRow, Document, PlainText, RawRow
from .shuffling import shuffled
from .text import read_text

# A passage of shuffled plain text has at least this many characters for each token of a row: about two rows of English.
_PASSAGE_CHARACTERS_PER_TOKEN = 8
_MOST_KEYS_NAMED = 12


class SourceReader:
    """Reads any source but a `qad.dataset` output. Call `report` once, after the last document that is needed.

    `tokens` is the length of a row, which sets how finely plain text is shuffled.
    """

    def __init__(self, entry: WeightedSource, warn: Callable[[str], None], tokens: int = 512) -> None:
        self._entry, self._warn, self._tokens = entry, warn, tokens
        self._parser, self._left_out = RowParser(entry.column), list[Path]()
        self._passes, self._skipped, self._first_problem = 0, 0, ""

    def documents(self) -> Iterator[Document]:
        """The documents, lazily. Each call starts again and gives the same order."""
        self._passes += 1
        rows: Iterable[RawRow] = (row for path in self._files() for row in self._rows(path))
        if self._entry.shuffle:
            rows = shuffled(rows, self._entry.seed, _PASSAGE_CHARACTERS_PER_TOKEN * self._tokens)
        usable = 0
        for location, row in rows:
            try:
                content = row if isinstance(row, PlainText) else self._parser.parse(row)
            except BadRow as problem:
                self.bad_row(location, str(problem))
            else:
                usable += 1
                yield Document(location, content)
        if self._skipped and not usable:
            raise LaneError(f"every row of {self._entry.source} is bad. The first is {self._first_problem}", key="data")

    def bad_row(self, location: str, problem: str) -> None:
        """Raises LaneError, or under `on_bad_row: skip` counts the row and returns.

        `problem` is one or more whole sentences that follow the location and a colon.
        """
        if self._entry.on_bad_row == "error":
            skipping = "If other rows are good, [{source: FILE, on_bad_row: skip}] leaves out such rows."
            raise LaneError(f"{location}: {problem} {skipping}", key="data")
        # A later pass meets the same rows again.
        if self._passes <= 1:
            self._skipped += 1
            self._first_problem = self._first_problem or f"{location}: {problem}"

    def report(self) -> None:
        """Warns of what was left out so far."""
        source = self._entry.source
        if self._left_out:
            names = name_some(self._left_out, self._entry)
            self._warn(f"left out of {source}: {names}. To read one, name it as a source, or with a glob.")
        if keys := sorted(self._parser.unused_keys)[:_MOST_KEYS_NAMED]:
            self._warn(
                f"rows of {source} hold keys that are not used: {', '.join(keys)}. To use one, rename it (an answer "
                "to a `prompt` is its `completion`), or read it alone with [{source: FILE, column: KEY}]."
            )
        if keys := sorted(self._parser.unusual_message_keys)[:_MOST_KEYS_NAMED]:
            self._warn(f"messages of {source} hold keys that count only if the template reads them: {', '.join(keys)}.")
        for note in sorted(self._parser.notes):
            self._warn(note)
        if self._skipped:
            rows = "1 bad row" if self._skipped == 1 else f"{self._skipped} bad rows"
            self._warn(f"skipped {rows} of {source}. The first is {self._first_problem}")

    def _files(self) -> Iterable[Path]:
        if is_hub_data(source := self._entry.source):
            self._left_out = hub_files_left_out(str(source))
            return hub_downloads(str(source))
        selection = select_files(self._entry)
        self._left_out = selection.left_out
        return selection.files

    def _rows(self, path: Path) -> Iterable[RawRow]:
        match file_kind(path):
            case "packed":
                raise LaneError(f"{path} cannot be read as it is. Unpack it, or save it as text, JSON Lines or CSV.")
            case "parquet":
                return parquet_rows(path)
            case "arrow":
                return arrow_rows(path)
            case "json" if self._entry.format == "auto":
                return json_rows(path)
            case "csv" if self._entry.format == "auto":
                return csv_rows(path, self._entry.column, self._parser.notes)
        if self._entry.column is not None:
            self._parser.notes.add(f"`column` does not apply to the plain text in {self._entry.source}.")
        return [(str(path), PlainText(read_text(path)))]
