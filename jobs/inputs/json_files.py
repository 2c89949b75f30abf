"""The rows of a JSON file: JSON Lines, one array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

from launcher.lane import LaneError

from .records import BadRow, RawRow
from .text import decode, split_lines

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
# The decoder reports a word, number or escape that is cut short at its start, and none is longer than this.
_LONGEST_WORD = 16


def json_rows(path: Path) -> Iterator[RawRow]:
    """The layout is told from the first characters, since both suffixes are used for all three."""
    pieces, start = decode(path), ""
    while len(start.strip()) < 2 and (piece := next(pieces, None)) is not None:
        start += piece
    pieces = chain([start], pieces)
    if start.lstrip().startswith("["):
        return _array(_Stream(path, pieces), path)
    return _objects(_Stream(path, pieces), path) if re.match(r"\s*\{ *\n", start) else _lines(pieces, path)


def _lines(pieces: Iterator[str], path: Path) -> Iterator[RawRow]:
    for number, line in enumerate(split_lines(pieces), start=1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                row = BadRow(f"this is not JSON ({error}). Each line must be one JSON object.")
            yield f"{path}, line {number}", row


def _array(stream: "_Stream", path: Path) -> Iterator[RawRow]:
    stream.take("[")
    for number in count(1):
        if stream.peek() == "]":
            break
        if number > 1:
            stream.take(",")
        yield f"{path}, item {number}", stream.value()
    stream.take("]")
    if stream.peek():
        raise stream.error("more follows the array")


def _objects(stream: "_Stream", path: Path) -> Iterator[RawRow]:
    for number in count(1):
        if not stream.peek():
            return
        yield f"{path}, item {number}", stream.value()


class _Stream:
    """Decodes one JSON value at a time, and holds little more text than that value's."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._lines_dropped = "", 0, 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise self.error(f"expected {character!r}" if self.peek() else "the file ends inside the array")
        self._at += 1

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if not (is_cut and self._read_more()):
                    raise self.error(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from None
            else:
                # A number may go on in the next piece.
                if end < len(self._text) - _LONGEST_WORD or not self._read_more():
                    self._at = end
                    return value

    def error(self, problem: str, position: int | None = None) -> LaneError:
        line = 1 + self._lines_dropped + self._text.count("\n", 0, self._at if position is None else position)
        return LaneError(f"{self._path}, line {line}: this is not JSON ({problem}). Correct it, or write it again.")

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is decoded only a few times. False at the end of the file."""
        more = ""
        while len(more) <= len(self._text) - self._at and (piece := next(self._pieces, None)) is not None:
            more += piece
        if more:
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
