"""The state folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..base.files import try_lock

CACHE_FORMAT = 1


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls) -> Self:
        return cls(Path(os.environ.get("LAUNCH_HOME") or ".launch").expanduser().absolute())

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
