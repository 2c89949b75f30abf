"""The state folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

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

    def create(self) -> None:
        is_new = not self.path.exists()
        for folder in (self.runs, self.cache, self.digests):
            folder.mkdir(parents=True, exist_ok=True)
        if is_new:
            (self.path / ".gitignore").write_text("*\n")
