"""Reading one data file: plain text, or JSON Lines or Parquet of texts, prompts and chats."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath
from typing import Any, TextIO

from launcher.lane import LaneError

KINDS = {
    **dict.fromkeys((".txt", ".text", ".raw", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "lines"),
    ".parquet": "parquet",
}

_PIECE_CHARACTERS = 2**16
_PARQUET_ROWS = 4096
_ROLES = ("system", "user", "assistant")
_RECORD_FORMS = '{"text": ...}, {"prompt": ...} or {"messages": [{"role": ..., "content": ...}]}'


@dataclass(frozen=True)
class Turn:
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    """The model writes the answer where there is none."""

    prompt: tuple[Turn, ...]
    answer: str | None


type Record = str | Chat


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() == ".gz"


def kind_of(path: PurePath, otherwise: str | None = "text") -> str | None:
    return KINDS.get((path.with_suffix("") if is_compressed(path) else path).suffix.lower(), otherwise)


def read_text(path: Path, characters: int = _PIECE_CHARACTERS) -> Iterator[str]:
    """The file in pieces."""
    with _open_text(path) as file:
        while piece := file.read(characters):
            if "\0" in piece:
                raise LaneError(f"{path} is not text. Give a UTF-8 text, JSON Lines or Parquet file.")
            yield piece


def read_records(path: Path, column: str | None = None) -> Iterator[Record]:
    for place, record in _table_rows(path) if kind_of(path) == "parquet" else _lines(path):
        if column is not None:
            if not isinstance(record, dict) or column not in record:
                raise LaneError(f"{place} has no {column!r}. Correct `column`.")
            record = {"messages" if isinstance(record[column], list) else "text": record[column]}
        yield _parse_record(record, place)


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    with _open_text(path) as file:
        for number, line in enumerate(file, start=1):
            place = f"{path}, line {number}"
            try:
                if line.strip():
                    yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise LaneError(f"{place} is not JSON ({error}). Each line must be {_RECORD_FORMS}.") from None


def _table_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import polars

    for first in count(0, _PARQUET_ROWS):
        try:
            rows = polars.scan_parquet(path, glob=False).slice(first, _PARQUET_ROWS).collect().to_dicts()
        except (polars.exceptions.PolarsError, OSError) as error:
            raise LaneError(f"{path} is not a whole Parquet file ({error}). Write or download it again.") from None
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=first + 1))
        if len(rows) < _PARQUET_ROWS:
            return


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opened: Any = gzip.open if is_compressed(path) else open
    try:
        with opened(path, "rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with opened(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise LaneError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LaneError(f"{path} is not a whole gzip file ({error}). Write or download it again.") from None
    except OSError as error:
        raise LaneError(f"cannot read {path}: {error.strerror}.") from None


def _parse_record(record: Any, place: str) -> Record:
    match record:
        case {"messages": [_, *_] as messages}:
            *before, last = (_parse_turn(message, place) for message in messages)
            if last.role != "assistant":
                return Chat((*before, last), None)
            if before:
                return Chat(tuple(before), last.content)
            raise LaneError(f"{place} has an answer with nothing before it. Add the user's message.")
        case {"text": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(answer)}:
            return Chat((Turn("user", prompt),), answer)
        case {"prompt": str(prompt)}:
            return Chat((Turn("user", prompt),), None)
        case {"text": None}:
            return ""
        case dict():
            raise LaneError(
                f"{place} must be {_RECORD_FORMS}. It has {', '.join(record) or 'no keys'}. "
                "To read another key, write the data as [{source: FILE, column: KEY}]."
            )
    raise LaneError(f"{place} must be {_RECORD_FORMS}.")


def _parse_turn(message: object, place: str) -> Turn:
    match message:
        case {"role": str(role), "content": str(content)} if role.lower() in _ROLES:
            return Turn(role.lower(), content)
    raise LaneError(f'{place}: each message needs a "role" ({", ".join(_ROLES)}) and a string "content".')
