"""Reading a file as text, a piece at a time, whatever its encoding, line ends and compression."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from launcher.lane import LaneError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PIECE_CHARACTERS = 2**16
_READ_BYTES = 2**13


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in _OPENERS


def read_text(path: Path) -> Iterator[str]:
    """The text of a plain file, in pieces, so that a large file is never in memory whole."""
    for piece in _even_pieces(decode(path)):
        if "\0" in piece:
            raise LaneError(f"{path} is not text. Give a UTF-8 text, JSON, CSV, Parquet or Arrow file.")
        yield piece


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Splits at newlines only. `str.splitlines` would also split at characters that a JSON string may hold."""
    line = ""
    for part in chain.from_iterable(map(io.StringIO, pieces)):
        line += part
        if line.endswith("\n"):
            yield line
            line = ""
    yield line


def decode(path: Path) -> Iterator[str]:
    """Reads UTF-8, or what the byte-order mark names, and turns CRLF and CR into newlines."""
    import webencodings  # The base install lacks it: see the note in models.py.

    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            pieces, _ = webencodings.iter_decode(iter(lambda: file.read(_READ_BYTES), b""), "utf-8", errors="strict")
            yield from map(newlines.decode, pieces)
        yield newlines.decode("", final=True)
    except UnicodeError:
        raise LaneError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise LaneError(f"cannot read {path}: {error.strerror}.") from None
        kind = "gzip" if path.suffix.lower() == ".gz" else path.suffix[1:]
        raise LaneError(f"{path} is not a whole {kind} file ({error}). Write or download it again.") from None


def _even_pieces(pieces: Iterable[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        text += piece
        while len(text) >= _PIECE_CHARACTERS:
            yield text[:_PIECE_CHARACTERS]
            text = text[_PIECE_CHARACTERS:]
    if text:
        yield text
