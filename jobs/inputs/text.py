"""Reading data files: plain text, or JSON Lines of texts, prompts and chats."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from launcher.lane import LaneError

type DataSource = Path | str

DATA_HELP = "a text file, a JSON Lines file, a `qad.dataset` output, `builtin:prompts` or `builtin:heldout`"
DATASET_RECORD = "dataset.json"

_BUILTIN = {f"builtin:{name}": Path(__file__).with_name(f"{name}.jsonl") for name in ("prompts", "heldout")}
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


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def data_path(source: DataSource, key: str | None = None) -> Path:
    if isinstance(source, Path):
        return source
    if source not in _BUILTIN:
        raise LaneError(f"there is no file {source!r} in {Path.cwd()}. Give {DATA_HELP.replace('`', '')}.", key=key)
    return _BUILTIN[source]


def check_data(source: DataSource, key: str, samples: int) -> Path:
    """Finds the file, and reads as much of it as the lane can need to find out whether it is usable."""
    path = data_path(source, key)
    try:
        if path.is_dir() and not (path / DATASET_RECORD).is_file():
            raise LaneError(f"{path} is a folder, but not the output of qad.dataset. Name a file in it.")
        if path.is_file():
            found = list(islice(read_records(path), samples)) if is_json_lines(path) else read_text(path, 2**20).strip()
            if not found:
                raise LaneError(f"{path} is empty. Give a file with some text in it.")
    except LaneError as error:
        raise LaneError(str(error), key=key) from None
    return path


def read_text(path: Path, characters: int) -> str:
    with _open_text(path) as file:
        text = file.read(characters)
    if "\0" in text:
        raise LaneError(f"{path} is not text. Give a UTF-8 text or JSON Lines file.")
    return text


def read_records(path: Path) -> Iterator[Record]:
    with _open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield _parse_record(line, f"{path}, line {number}")


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise LaneError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise LaneError(f"cannot read {path}: {error.strerror}.") from None


def _parse_record(line: str, place: str) -> Record:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise LaneError(f"{place} is not JSON ({error}). Each line must be {_RECORD_FORMS}.") from None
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
    raise LaneError(f"{place} must be {_RECORD_FORMS}.")


def _parse_turn(message: object, place: str) -> Turn:
    match message:
        case {"role": str(role), "content": str(content)} if role.lower() in _ROLES:
            return Turn(role.lower(), content)
    raise LaneError(f'{place}: each message needs a "role" ({", ".join(_ROLES)}) and a string "content".')
