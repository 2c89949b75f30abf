"""The contents of the files that were sent here, by their hashes, and making a run's files from them."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...backends.ssh.messages import Entry, Manifest
from ...base.errors import Damaged, LaunchError
from ...base.files import read_json, write_json
from ...store.digests import Digests
from ...store.garbage import Garbage, remove
from ...store.home import Home
from ...store.runs import Run, run_ids

# An input is a hard link to its blob. Every blob has this time, so one that a job has written to is known by another.
_UNTOUCHED_NS = 10**18
# In a run's folder, the manifest of the snapshot that was last unpacked there.
_MANIFEST_FILE = "sent.json"


class Blobs:
    def __init__(self, home: Home) -> None:
        self._home, self._folder = home, home.path / "blobs"

    def has(self, blob: str) -> bool:
        with suppress(FileNotFoundError):
            return (self._folder / blob).stat().st_mtime_ns == _UNTOUCHED_NS
        return False

    def store(self, blob: str, source: str, blocks: Iterable[bytes]) -> None:
        self._folder.mkdir(exist_ok=True)
        partial = self._folder / f".{os.urandom(8).hex()}"
        try:
            with partial.open("wb") as file:
                file.writelines(blocks)
            if Digests(self._home).of(partial) != blob.removesuffix("x"):
                raise LaunchError(f"{source} changed while it was being sent. Start the run again.")
            partial.chmod(0o555 if blob.endswith("x") else 0o444)
            os.utime(partial, ns=(_UNTOUCHED_NS, _UNTOUCHED_NS))
            partial.replace(self._folder / blob)
        finally:
            partial.unlink(missing_ok=True)

    def place_inputs(self, manifest: Manifest) -> None:
        for name, entry in manifest.items():
            path = self._home.path / name
            (path.parent if entry.blob else path).mkdir(parents=True, exist_ok=True)
            if entry.blob and not (path.exists() and path.samefile(self._folder / entry.blob)):
                partial = self._folder / f".{os.urandom(8).hex()}"
                try:
                    partial.hardlink_to(self._folder / entry.blob)
                except OSError:
                    # A file has a limit on its links, and some file systems have none.
                    shutil.copy2(self._folder / entry.blob, partial)
                partial.replace(path)

    def place_snapshot(self, run: Run, manifest: Manifest) -> None:
        """At a resume only the differences are made, so what the jobs wrote into their working folder stays."""
        earlier: Manifest = {}
        with suppress(FileNotFoundError, Damaged):
            earlier = read_json(dict[str, Entry], run.folder / _MANIFEST_FILE)
        for name in earlier.keys() - manifest.keys():
            if earlier[name] != Entry():
                with suppress(OSError):
                    (self._home.path / name).unlink()
        for name, entry in manifest.items():
            if entry != earlier.get(name) or not os.path.lexists(self._home.path / name):
                self._place(self._home.path / name, entry)
        write_json(run.folder / _MANIFEST_FILE, manifest)

    def _place(self, path: Path, entry: Entry) -> None:
        if path.is_symlink() or path.is_file():
            path.unlink()
        if entry == Entry():
            path.mkdir(parents=True, exist_ok=True)
            return
        shutil.rmtree(path, ignore_errors=True)
        if entry.target is not None:
            path.symlink_to(entry.target)
        elif entry.blob:
            shutil.copyfile(self._folder / entry.blob, path)
            if entry.blob.endswith("x"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns))

    def collect(self, going: Iterable[str], *, dry_run: bool) -> Iterator[Garbage]:
        """Removes the inputs and blobs that no run uses, other than those `going`. Hold the exclusive lock."""
        runs = [Run(self._home, run_id) for run_id in set(run_ids(self._home)).difference(going)]
        texts = [run.record_text() for run in runs]
        texts += [path.read_text() for run in runs if (path := run.folder / _MANIFEST_FILE).exists()]
        used = set(re.findall(r"[0-9a-f]{64}x?", "".join(texts)))
        unused = [path for path in sorted(self._folder.glob("*")) if path.name not in used]
        of_inputs = {path for path in unused if path.stat().st_nlink > 1}
        yield from (remove(path, dry_run=dry_run) for path in unused if path not in of_inputs)
        inputs = sorted((self._home.path / "inputs").glob("*"))
        yield from (remove(path, dry_run=dry_run) for path in inputs if path.name not in used)
        # These were counted with their inputs.
        for path in of_inputs:
            if path.stat().st_nlink == 1:
                remove(path, dry_run=dry_run)
