"""What travels between the launcher and its agent over a pair of pipes: JSON messages, and streams of bytes."""

import io
import json
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import IO, Any

from ...base.errors import LaunchError, Refusal
from ...base.typed import unstructure

BLOCK_BYTES = 2**20
# The first byte of a block of a stream, where a message has "{". A stream ends with an empty block.
_DATA = b"D"


class Dropped(Exception):
    """The other side has gone, or has been silent for too long."""


class FarError(LaunchError):
    """The agent could not do what was asked, and is ready for the next request."""


class FarRefusal(FarError, Refusal):
    pass


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        """It takes over the two file descriptors."""
        self._reader, self._writer = Connection(reading, writable=False), Connection(writing, readable=False)
        # The seconds after which silence counts as a dropped link.
        self.patience: float | None = None
        # Takes each line for the user that the other side sends.
        self.notify: Callable[[str], None] = lambda line: None

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def send(self, **message: object) -> None:
        self._write(json.dumps(unstructure(message)).encode())

    def receive(self) -> dict[str, Any]:
        """The next message. What is left of a stream that was given up is skipped."""
        while isinstance(frame := self._next(), bytes):
            pass
        return frame

    @property
    def has_news(self) -> bool:
        return self._reader.poll()

    @contextmanager
    def sending_stream(self) -> Iterator[IO[bytes]]:
        with io.BufferedWriter(_Sink(lambda block: self._write(_DATA + block)), BLOCK_BYTES) as stream:
            yield stream
        self._write(_DATA)

    def receive_blocks(self) -> Iterator[bytes]:
        while (frame := self._next()) != b"":
            if not isinstance(frame, bytes):
                raise Dropped
            yield frame

    def receive_stream(self) -> IO[bytes]:
        return io.BufferedReader(_Source(self.receive_blocks()), BLOCK_BYTES)

    def _write(self, frame: bytes) -> None:
        try:
            self._writer.send_bytes(frame)
        except OSError:
            raise Dropped from None

    def _next(self) -> dict[str, Any] | bytes:
        while True:
            try:
                if not self._reader.poll(self.patience):
                    raise Dropped
                frame = self._reader.recv_bytes()
            except (EOFError, OSError):
                raise Dropped from None
            if frame.startswith(_DATA):
                return frame[1:]
            message: dict[str, Any] = json.loads(frame)
            if "error" in message:
                raise (FarRefusal if message["is_refusal"] else FarError)(message["error"])
            if "note" not in message:
                return message
            self.notify(message["note"])


class _Sink(io.RawIOBase):
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        if block := bytes(data):
            self._send(block)
        return len(block)


class _Source(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = blocks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if not (count := self._block.readinto(buffer)):
            self._block = io.BytesIO(next(self._blocks, b""))
            count = self._block.readinto(buffer)
        return count
