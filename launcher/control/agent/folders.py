"""Sending logs and folders back to the submitter."""

import tarfile
from contextlib import suppress
from pathlib import Path

from ...backends.ssh.channel import BLOCK_BYTES, Channel


def send_log(channel: Channel, task_id: str, log: Path, start: int, known: bytes) -> None:
    """Sends what follows the `known` bytes at `start`, or all of a log that has others there."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(start)
        if is_replaced := file.read(len(known)) != known:
            file.seek(0)
        channel.send(task=task_id, start=file.tell(), is_replaced=is_replaced)
        # It may grow faster than it can be sent.
        left = log.stat().st_size - file.tell()
        with channel.sending_stream() as stream:
            while left > 0 and (block := file.read(min(left, BLOCK_BYTES))):
                left -= stream.write(block)


def send_folder(channel: Channel, folder: Path) -> None:
    with channel.sending_stream() as stream, tarfile.open(fileobj=stream, mode="w|", bufsize=BLOCK_BYTES) as tar:
        tar.copybufsize = BLOCK_BYTES  # type: ignore[attr-defined]
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name)
