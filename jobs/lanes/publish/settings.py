"""The settings of `model.publish`."""

from dataclasses import dataclass
from pathlib import Path

from launcher.lane import setting


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Path = setting("an `export` output")
    repo: str = setting("the repository on the hub, as `owner/name`; it is created if it does not exist")
    private: bool = setting("whether only its owner may see the repository", True)
