"""Moving files between the state folder and its copy on the volume. Both use the same relative paths."""

import io
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import modal
from modal.exception import NotFoundError
from modal.types import FileEntry, FileEntryType

from ...base.errors import LaunchError
from ...store.home import Home
from ...store.outputs import discard, publish
from ...store.runs import Run
from ...store.seals import Seal, seal_path
from .records import SUBMISSION
from .remote import TIMEOUT_SECONDS, within
from .settings import Settings

# A transfer that is slower than this is taken to have stalled.
_SLOWEST_BYTES_A_SECOND = 100_000


def files_under(path: Path, *, follow: bool = False) -> Iterator[Path]:
    """Without `follow`, a symbolic link is listed as itself."""
    if (path.is_symlink() and not follow) or path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            # A link to a folder above it would never end.
            if not (follow and child.is_symlink() and path.resolve().is_relative_to(child.resolve())):
                yield from files_under(child, follow=follow)


def _seconds(size: int) -> float:
    return TIMEOUT_SECONDS + size / _SLOWEST_BYTES_A_SECOND


class Store:
    def __init__(self, settings: Settings, home: Home) -> None:
        self.volume = modal.Volume.from_name(
            settings.volume, environment_name=settings.environment, create_if_missing=True
        )
        self._home = home.path

    def name(self, path: Path) -> str:
        return str(path.relative_to(self._home))

    def upload(self, files: Mapping[str, Path]) -> None:
        """Uploads all the files or none. Modal's client sends only the contents that the service does not have."""

        def send() -> None:
            with self.volume.batch_upload(force=True) as batch:
                for name, path in files.items():
                    batch.put_file(path, name)

        within("uploading", send, _seconds(sum(path.stat().st_size + 10_000 for path in files.values())))

    def confirm(self, run: Run) -> None:
        """Lets the coordinator begin, now that this machine has recorded its call and so can follow or cancel it."""
        self.upload({self.name(run.folder / SUBMISSION): run.folder / SUBMISSION})

    def entries(self, name: str, *, recursive: bool = False) -> list[FileEntry]:
        def listing() -> list[FileEntry]:
            with suppress(NotFoundError):
                return self.volume.listdir(name, recursive=recursive)
            return []

        return within(f"listing {name}", listing)

    def remove(self, path: Path) -> None:
        if self.entries(self.name(path)):
            self.remove_entry(self.name(path))

    def remove_entry(self, name: str) -> None:
        with suppress(FileNotFoundError):
            within(f"removing {name}", lambda: self.volume.remove_file(name, recursive=True))

    def read(self, path: Path) -> bytes:
        buffer = io.BytesIO()
        within(f"reading {path.name}", lambda: self.volume.read_file_into_fileobj(self.name(path), buffer))
        return buffer.getvalue()

    def download(self, name: str, path: Path, size: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with partial.open("wb") as file:
                within(f"downloading {name}", lambda: self.volume.read_file_into_fileobj(name, file), _seconds(size))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def download_output(self, folder: Path, *, is_sealed: bool) -> None:
        """The folder gets its name only when it is whole and as its seal says, since it may then be a cache hit."""
        name, partial = self.name(folder), folder.with_name(f".{folder.name}.{os.getpid()}")
        entries = self.entries(name, recursive=True)
        if not entries and name not in (entry.path.strip("/") for entry in self.entries(self.name(folder.parent))):
            raise LaunchError(f"{name} is no longer on the volume. Run the spec again.")
        partial.mkdir(parents=True)
        try:
            if is_sealed:
                self.download(self.name(seal_path(folder)), seal_path(partial), 0)
            seal = Seal.read(partial)
            marks = seal.marks if seal else {}
            for entry in entries:
                path = partial / (relative := Path(entry.path.lstrip("/")).relative_to(name))
                if entry.type == FileEntryType.DIRECTORY:
                    path.mkdir(parents=True, exist_ok=True)
                # A download gives neither a link nor a file's mode, but the seal has both.
                elif (mark := marks.get(str(relative))) and stat.S_ISLNK(mark.mode):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.symlink_to(mark.digest)
                else:
                    self.download(entry.path, path, entry.size)
                    if mark:
                        path.chmod(stat.S_IMODE(mark.mode))
            if seal and (problem := replace(seal, trusts_times=False).breach(partial, allows_new_files=True)):
                raise LaunchError(f"{name} on the volume is not as it was published: {problem}. Run the spec again.")
            publish(partial, folder, Seal.of(partial, seal.version if seal else None))
        finally:
            discard(partial)

    def download_unfinished(self, possible: Sequence[Path], destination: Path) -> None:
        """Copies the first of these working folders that the volume has. A link cannot be downloaded."""
        for folder in possible:
            name = self.name(folder)
            siblings = {entry.path.strip("/"): entry.type for entry in self.entries(self.name(folder.parent))}
            if siblings.get(name) == FileEntryType.DIRECTORY:
                discard(destination)
                destination.mkdir(parents=True)
                for entry in self.entries(name, recursive=True):
                    if entry.type == FileEntryType.FILE:
                        relative = Path(entry.path.lstrip("/")).relative_to(name)
                        self.download(entry.path, destination / relative, entry.size)
                return
