"""Sending a run's snapshot and inputs. Only contents that the far machine does not have travel."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...base.errors import LaunchError
from ...store.digests import Digests
from ...store.runs import Run
from .channel import BLOCK_BYTES, Channel
from .link import ask_agent
from .messages import Entry, Manifest

_MIB_WORTH_A_NOTE = 16


class Shipment:
    def __init__(self, run: Run) -> None:
        """Hashes all the files, which may take long, and so is done before the far machine waits for them."""
        self._digests, self._home = Digests(run.home), run.home.path
        # By blob, a file with those contents.
        self._sources: dict[str, Path] = {}
        self.snapshot: Manifest = dict(self._snapshot_entries(run))
        moved = run.record.snapshot.moved if run.record.snapshot else {}
        self._inputs = {name: Path(original) for original, name in moved.items() if name.startswith("inputs/")}
        self.inputs: Manifest = dict(self._input_entries())

    def _snapshot_entries(self, run: Run) -> Iterator[tuple[str, Entry]]:
        paths = [run.folder / "site.json", run.folder / "code.json"]
        for top in ("code", "packages"):
            for folder, _, names in (run.folder / top).walk():
                paths += [folder, *(folder / name for name in names)]
        for path in paths:
            name = str(path.relative_to(self._home))
            if path.is_symlink():
                yield name, Entry(target=str(path.readlink()))
            else:
                yield name, Entry() if path.is_dir() else self._file(path)

    def _input_entries(self) -> Iterator[tuple[str, Entry]]:
        """An input that has changed here is left out. A resume can do without it, if the far machine still has it."""
        for name, original in self._inputs.items():
            if original.exists() and name == f"inputs/{self._digests.of(original)}/{original.name}":
                yield from [(name, Entry())] if original.is_dir() else []
                for path in self._digests.files_of(original):
                    yield str(Path(name, path.relative_to(original))), self._file(path)

    def _file(self, path: Path) -> Entry:
        status = path.stat()
        blob = self._digests.of(path) + "x" * bool(status.st_mode & 0o100)
        self._sources[blob] = path
        return Entry(blob=blob, modified_ns=status.st_mtime_ns)

    def send(self, channel: Channel, notify: Callable[[str], None]) -> None:
        changed = [name for name in self._inputs if name not in self.inputs]
        for name in ask_agent(channel, "missing_paths", names=changed):
            raise LaunchError(f"{self._inputs[name]} has changed since the run was submitted. Start a new run.")
        blobs = ask_agent(channel, "missing_blobs", blobs=list(self._sources))
        if (mib := _size(self._sources[blob] for blob in blobs) / 2**20) >= _MIB_WORTH_A_NOTE:
            notify(f"Sending {mib:.0f} MiB in {len(blobs)} file{'s' * (len(blobs) != 1)}")
        channel.send(call="store_blobs", arguments={"sources": {blob: str(self._sources[blob]) for blob in blobs}})
        for blob in blobs:
            # An early answer is an error, such as a full disk.
            if channel.has_news:
                break
            with self._sources[blob].open("rb") as file, channel.sending_stream() as stream:
                shutil.copyfileobj(file, stream, BLOCK_BYTES)
        channel.receive()


def _size(paths: Iterable[Path]) -> int:
    return sum(map(os.path.getsize, paths))
