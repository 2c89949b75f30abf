"""The state folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import Self

from ..base.files import try_lock
from ..base.frozen import frozen

CACHE_FORMAT = 1

_NAME = ".launch"


def repository_around(directory: Path) -> Path | None:
    return next((folder for folder in (directory, *directory.parents) if os.path.exists(folder / ".git")), None)  # noqa: PTH110


def _project_folders_above(directory: Path) -> Iterator[Path]:
    """Up to the top of the git repository. The home folder holds many projects, and a job's snapshot is one itself."""
    top, home = repository_around(directory), Path(os.path.expanduser("~"))  # noqa: PTH111 (this one never raises)
    for below, folder in pairwise((directory, *directory.parents)):
        if below == top or folder.name == _NAME or home.is_relative_to(folder):
            return
        yield folder


def _is_ours(state_folder: Path) -> bool:
    """Another user's, as in /tmp, is not this project's."""
    with suppress(OSError):
        return (state_folder / "runs").stat().st_uid == os.getuid()
    return False


@frozen
class Home:
    path: Path

    @classmethod
    def find(cls) -> Self:
        """LAUNCH_HOME, or else the nearest `.launch` in the project, or else a new one in the working folder."""
        if named := os.environ.get("LAUNCH_HOME"):
            return cls(Path(named).expanduser().absolute())
        here = Path.cwd()
        above = (folder / _NAME for folder in _project_folders_above(here))
        return cls(here / _NAME if (here / _NAME).exists() else next(filter(_is_ours, above), here / _NAME))

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def cache(self) -> Path:
        """A folder here that is named by a key alone is complete: it got that name by a rename."""
        return self.path / "cache" / f"v{CACHE_FORMAT}"

    @property
    def digests(self) -> Path:
        return self.path / "digests"

    @property
    def compiled(self) -> Path:
        """JAX's compilation cache. It may be deleted at any time."""
        return self.path / "compiled"

    @property
    def checks(self) -> Path:
        """The outcomes of rehearsals. They may be deleted at any time."""
        return self.path / "checks"

    @property
    def environments(self) -> Path:
        """The virtual environments of steps with `requirements`."""
        return self.path / "environments"

    @property
    def images(self) -> Path:
        """What Apptainer has pulled from registries."""
        return self.path / "images"

    @contextmanager
    def locked(self, *, exclusive: bool = False) -> Iterator[None]:
        """A submitter shares this lock from its first look in the cache until its run is recorded. `gc` waits."""
        self.create()
        (self.path / "gc.lock").touch()
        with try_lock(self.path / "gc.lock", shared=not exclusive, wait=True) or nullcontext():
            yield

    def create(self) -> None:
        is_new = not self.path.exists()
        for folder in (self.runs, self.cache, self.digests):
            folder.mkdir(parents=True, exist_ok=True)
        if is_new:
            (self.path / ".gitignore").write_text("*\n")
