"""The site file: what belongs to a place and not to a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from . import yaml_text
from .errors import BadValue, Key, LaunchError, suggest

VARIABLE = "LAUNCH_SITE"

_SECTIONS = ("cards", "prices", "rules", "sites")


def find() -> Path | None:
    if named := os.environ.get(VARIABLE):
        return Path(named).expanduser().absolute()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return next(
        (path.absolute() for path in (Path("launch-site.yaml"), config / "launch/site.yaml") if path.is_file()), None
    )


@contextmanager
def section(name: str) -> Iterator[Any]:
    """The section as it was typed, or None. A `BadValue` from the block gets the file and line."""
    path = find()
    data, lines = _read(path) if path else ({}, {})
    try:
        for other in data:
            if other not in _SECTIONS:
                raise BadValue((other,), f"unknown key in a site file. {suggest(other, _SECTIONS)}")
        yield data.get(name)
    except BadValue as error:
        line = next((lines[key] for end in range(len(error.key), 0, -1) if (key := error.key[:end]) in lines), 1)
        raise LaunchError(f"{path}:{line}: {error}") from None


@cache
def _read(path: Path) -> tuple[dict[str, Any], dict[Key, int]]:
    data, lines = yaml_text.read_file(path)
    if data is not None and not isinstance(data, dict):
        raise LaunchError(f"{path}: a site file is `key: value` pairs, with any of {', '.join(_SECTIONS)}.")
    return data or {}, lines
