"""Reading one data file: plain text, or JSON Lines or Parquet of texts, prompts and chats."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import batched, chain, count
from pathlib import Path, PurePath

from launcher.lane import LaneError

from .records import Chat, Document, Message, Record

KINDS = {
    **dict.fromkeys((".txt", ".text", ".raw", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "lines"),
    ".parquet": "parquet",
}

_PIECE_CHARACTERS = 2**16
_READ_BYTES = 2**13
_PARQUET_ROWS = 4096
_ROLES = ("system", "user", "assistant")
_RECORD_FORMS = '{"text": ...}, {"prompt": ...} or {"messages": [{"role": ..., "content": ...}]}'


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() == ".gz"


def file_kind(path: PurePath, otherwise: str | None = "text") -> str | None:
    """One of the values of KINDS, going by the file's suffix. A final `.gz` is ignored."""
    return KINDS.get((path.with_suffix("") if is_compressed(path) else path).suffix.lower(), otherwise)


def read_text(path: Path) -> Iterator[str]:
    """The text of a plain file, in pieces, so that a large file is never in memory whole."""
    for piece in map("".join, batched(chain.from_iterable(_decode(path)), _PIECE_CHARACTERS)):
        if "\0" in piece:
            raise LaneError(f"{path} is not text. Give a UTF-8 text, JSON Lines or Parquet file.")
        yield piece


def read_records(path: Path, column: str | None = None) -> Iterator[Document]:
    """The texts and chats of a JSON Lines or Parquet file. `column` names the key that holds them."""
    for location, record in _parquet_rows(path) if file_kind(path) == "parquet" else _json_lines(path):
        if column is not None:
            if not isinstance(record, dict) or column not in record:
                raise LaneError(f"{location} has no {column!r}. Correct `column`.")
            record = {"messages" if isinstance(record[column], list) else "text": record[column]}
        yield Document(location, _parse_record(record, location))


def _json_lines(path: Path) -> Iterator[tuple[str, object]]:
    """Each record of a JSON Lines file, after its location for error messages."""
    for number, line in enumerate(_split_lines(_decode(path)), start=1):
        location = f"{path}, line {number}"
        try:
            if line.strip():
                yield location, json.loads(line)
        except json.JSONDecodeError as error:
            raise LaneError(f"{location} is not JSON ({error}). Each line must be {_RECORD_FORMS}.") from None


def _split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Splits at newlines only. `str.splitlines` would also split at characters that a JSON string may hold."""
    line = ""
    for part in chain.from_iterable(map(io.StringIO, pieces)):
        line += part
        if line.endswith("\n"):
            yield line
            line = ""
    yield line


def _parquet_rows(path: Path) -> Iterator[tuple[str, object]]:
    # The base install lacks it. It would also add 0.4 s to the start of `launch` (`python -X importtime`).
    import polars

    for first in count(0, _PARQUET_ROWS):
        try:
            rows = polars.scan_parquet(path, glob=False).slice(first, _PARQUET_ROWS).collect().to_dicts()
        except (polars.exceptions.PolarsError, OSError) as error:
            raise LaneError(f"{path} is not a whole Parquet file ({error}). Write or download it again.") from None
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=first + 1))
        if len(rows) < _PARQUET_ROWS:
            return


def _decode(path: Path) -> Iterator[str]:
    """Reads UTF-8, or what the byte-order mark names, and turns CRLF and CR into newlines."""
    import webencodings  # The base install lacks it: see the note in models.py.

    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with gzip.open(path) if is_compressed(path) else path.open("rb") as file:
            pieces, _ = webencodings.iter_decode(iter(lambda: file.read(_READ_BYTES), b""), "utf-8", errors="strict")
            yield from map(newlines.decode, pieces)
        yield newlines.decode("", final=True)
    except UnicodeError:
        raise LaneError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise LaneError(f"{path} is not a whole gzip file ({error}). Write or download it again.") from None
    except OSError as error:
        raise LaneError(f"cannot read {path}: {error.strerror}.") from None


def _parse_record(record: object, location: str) -> Record:
    match record:
        case {"messages": [_, *_] as messages}:
            *before, last = (_parse_turn(message, location) for message in messages)
            if before or last["role"] != "assistant":
                return Chat((*before, last))
            raise LaneError(f"{location} has an answer with nothing before it. Add the user's message.")
        case {"text": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(answer)}:
            return Chat(({"role": "user", "content": prompt}, {"role": "assistant", "content": answer}))
        case {"prompt": str(prompt)}:
            return Chat(({"role": "user", "content": prompt},))
        case {"text": None}:
            return ""
        case dict():
            raise LaneError(
                f"{location} must be {_RECORD_FORMS}. It has {', '.join(record) or 'no keys'}. "
                "To read another key, write the data as [{source: FILE, column: KEY}]."
            )
    raise LaneError(f"{location} must be {_RECORD_FORMS}.")


def _parse_turn(message: object, location: str) -> Message:
    match message:
        case {"role": str(role), "content": str(content)} if role.lower() in _ROLES:
            return {"role": role.lower(), "content": content}
    raise LaneError(f'{location}: each message needs a "role" ({", ".join(_ROLES)}) and a string "content".')
