"""Putting a source's rows in random order. They wait on disk, so memory does not grow with their number."""

import pickle
import random
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, islice

from launcher.lane import LaneError

from .records import PlainText, RawRow


@dataclass(frozen=True)
class _Passage:
    """A part of a long text."""

    text: str


def shuffled(rows: Iterable[RawRow], seed: int, passage_characters: int) -> Iterator[RawRow]:
    """Every order is equally likely.

    A long plain text is cut into passages. Those that come out side by side are joined again, so that they fill
    whole windows.
    """
    mixed = _in_random_order(chain.from_iterable(_split(row, passage_characters) for row in rows), seed)
    for is_passage, group in groupby(mixed, key=lambda row: isinstance(row[1], _Passage)):
        if is_passage:
            yield _joined(group)
        else:
            yield from group


def _joined(passages: Iterator[RawRow]) -> RawRow:
    first = next(passages)
    return first[0], PlainText(each.text for _, each in chain([first], passages) if isinstance(each, _Passage))


def _split(row: RawRow, size: int) -> Iterator[RawRow]:
    location, content = row
    if not isinstance(content, PlainText):
        yield row
        return
    passages = _passages(content.pieces, size)
    if len(start := list(islice(passages, 2))) < 2:
        yield location, PlainText(start)
    else:
        yield from ((location, _Passage(text)) for text in chain(start, passages))


def _passages(pieces: Iterable[str], size: int) -> Iterator[str]:
    """Parts of up to twice `size` characters, which end after a line if they can, or else after a word."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start > 2 * size:
            ends = (text.find(mark, start + size, start + 2 * size) + 1 for mark in ("\n\n", "\n", " "))
            end = next(filter(None, ends), start + size)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _in_random_order(rows: Iterable[RawRow], seed: int) -> Iterator[RawRow]:
    # Python keeps the values of `random()` for a seed the same from one release to the next.
    generator = random.Random(seed)
    try:
        # A database with no name is a temporary file, which goes away even if the task is killed.
        with closing(sqlite3.connect("")) as database:
            database.executescript("PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; CREATE TABLE rows (key, row)")
            database.executemany(
                "INSERT INTO rows VALUES (?, ?)", ((generator.random(), pickle.dumps(row)) for row in rows)
            )
            database.execute("CREATE INDEX by_key ON rows (key)")
            for (row,) in database.execute("SELECT row FROM rows ORDER BY key"):
                yield pickle.loads(row)
    except sqlite3.OperationalError as error:
        raise LaneError(
            f"cannot keep a copy of the data for `shuffle` in the temporary folder ({error}). Set TMPDIR to a folder "
            "with more room, or name fewer files."
        ) from None
