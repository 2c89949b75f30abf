"""Keeping the values of secrets out of logs."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

_MARK = b"[secret]"
_BLOCK_BYTES = 64 * 1024
_DRAIN_SECONDS = 30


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
    secrets = [os.fsencode(os.environ[name]) for name in names if os.environ.get(name)]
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
