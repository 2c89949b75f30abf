"""Reading the documents of one data source, with its settings for order and for bad rows."""

from collections.abc import Callable, Iterator

from launcher.lane import LaneError

from .data import WeightedSource, data_files
from .records import Document, PlainText
from .text import file_kind, read_records, read_text


class SourceReader:
    """Reads any source but a `qad.dataset` output. Call `report` once, after the last document that is needed."""

    def __init__(self, entry: WeightedSource, warn: Callable[[str], None]) -> None:
        self._entry, self._warn = entry, warn
        self._passes, self._skipped, self._first_problem = 0, 0, ""

    def documents(self) -> Iterator[Document]:
        """The documents, lazily. Each call starts again and gives the same order."""
        self._passes += 1
        for path in data_files(self._entry.source):
            if file_kind(path) == "text":
                yield Document(str(path), PlainText(read_text(path)))
            else:
                yield from read_records(path, self._entry.column)

    def bad_row(self, location: str, problem: str) -> None:
        """Raises LaneError, or under `on_bad_row: skip` counts the row and returns.

        `problem` is one or more whole sentences that follow the location and a colon.
        """
        if self._entry.on_bad_row == "error":
            raise LaneError(f"{location}: {problem}", key="data")
        # A later pass meets the same rows again.
        if self._passes <= 1:
            self._skipped += 1
            self._first_problem = self._first_problem or f"{location}: {problem}"

    def report(self) -> None:
        """Warns of what was left out so far."""
        if self._skipped:
            self._warn(f"skipped {self._skipped} bad rows of {self._entry.source}. The first is {self._first_problem}")
