"""Keeping the values of secrets out of logs, and out of those of a child's files that the launcher shows."""

import io
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..base.files import open_regular, write_text
from ..base.secrets import MARK, hide, hide_in_childs_text, spellings, values_of
from ..protocol import CURVES_FILE, METRICS_FILE, WARNINGS_FILE
from ..store.metrics import load_metrics, safe

_MARK = MARK.encode()
_BLOCK_BYTES = 64 * 1024
_DRAIN_SECONDS = 30
_PIECE_CHARACTERS = 16 * 2**20


def redact(blocks: Iterable[bytes], secrets: Iterable[bytes]) -> Iterator[bytes]:
    """Replaces the secrets in a stream. The end of a block is held back only if it could be the start of one."""
    values = sorted(secrets, key=len, reverse=True)
    pattern, held = re.compile(b"|".join(map(re.escape, values))), b""
    for block in blocks:
        data = held + block
        starts = range(max(0, len(data) - len(values[0]) + 1), len(data))
        cut = next((at for at in starts if any(value.startswith(data[at:]) for value in values)), len(data))
        cut = next((match.start() for match in pattern.finditer(data) if match.start() < cut < match.end()), cut)
        held = data[cut:]
        yield pattern.sub(_MARK, data[:cut])
    yield pattern.sub(_MARK, held)


@contextmanager
def redacting(log: IO[bytes], names: Iterable[str]) -> Iterator[int]:
    """A file descriptor for a child to write to. Leave the block only once every process that has it has ended."""
    secrets = [os.fsencode(spelling) for value in values_of(names) for spelling in spellings(value)]
    if not secrets:
        yield log.fileno()
        return
    reader, writer = os.pipe()

    def copy() -> None:
        for block in redact(iter(lambda: os.read(reader, _BLOCK_BYTES), b""), secrets):
            # With a full disk the pipe must still be emptied, or the child would hang.
            with suppress(OSError):
                log.write(block)
        os.close(reader)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield writer
    finally:
        os.close(writer)
        thread.join(_DRAIN_SECONDS)


def scrub_results(folder: Path, names: Iterable[str]) -> None:
    """Hides secrets in the files of results themselves, since a later reader may not have the variables.

    A file is rewritten only if it holds one.
    """
    if not values_of(names):
        return
    for name, scrub in ((METRICS_FILE, _scrub_metrics), (WARNINGS_FILE, _scrub_lines), (CURVES_FILE, _scrub_lines)):
        if (path := folder / name).is_file() and os.access(path, os.R_OK):
            scrub(path)


def _scrub_metrics(path: Path) -> None:
    try:
        metrics = load_metrics(path)
    except ValueError:
        # Nothing of such a file is ever shown.
        return
    if (text := json.dumps(safe(metrics))).count(MARK) > json.dumps(metrics).count(MARK):
        write_text(path, text)


def _scrub_lines(path: Path) -> None:
    # In curves, a short secret that is a number must not be taken for a step or a value.
    hidden = hide if path.name == CURVES_FILE else hide_in_childs_text
    if all(hidden(text) == text for text in _whole_lines(path)):
        return
    scrubbed = path.with_name(f".{path.name}.scrubbed")
    with scrubbed.open("w", encoding="utf-8", newline="") as file:
        file.writelines(map(hidden, _whole_lines(path)))
    scrubbed.replace(path)


def _whole_lines(path: Path) -> Iterator[str]:
    """The file's text in large pieces, each of which ends with a line unless that line is too long to be shown."""
    with open_regular(path) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="replace", newline="") as text:
            while piece := text.read(_PIECE_CHARACTERS):
                yield piece + text.readline(_PIECE_CHARACTERS)
