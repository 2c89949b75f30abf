"""The site file, which describes a place and not a job: its cards, prices, rules and backends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from . import yaml_text
from .errors import BadValue, Key, LaunchError, suggest
from .typed import Plain

VARIABLE = "LAUNCH_SITE"

_SECTIONS = ("cards", "notify", "prices", "rules", "sites")


def find() -> Path | None:
    """The file that LAUNCH_SITE names, or else the one in the working folder, or else the user's own."""
    if named := os.environ.get(VARIABLE):
        return Path(named).expanduser().absolute()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    candidates = (Path("launch-site.yaml"), config / "launch/site.yaml")
    return next((path.absolute() for path in candidates if path.is_file()), None)


@contextmanager
def section(name: str) -> Iterator[Plain]:
    """Yields one section, unvalidated, or None. A `BadValue` raised in the block gets the file and line added."""
    path = find()
    data, lines = _read(path, _modified(path)) if path else ({}, {})
    try:
        for section_name in data:
            if section_name not in _SECTIONS:
                raise BadValue((section_name,), f"unknown key in a site file. {suggest(section_name, _SECTIONS)}")
        yield data.get(name)
    except BadValue as error:
        line = next((lines[key] for end in range(len(error.key), 0, -1) if (key := error.key[:end]) in lines), 1)
        raise LaunchError(f"{path}:{line}: {error}") from None


def _modified(path: Path) -> int | None:
    """A notebook lives through edits of the file. A pipe can be read only once, whatever its time."""
    return path.stat().st_mtime_ns if path.is_file() else None


@cache
def _read(path: Path, modified: int | None) -> tuple[dict[str, Plain], dict[Key, int]]:
    data, lines = yaml_text.read_file(path)
    if data is not None and not isinstance(data, dict):
        raise LaunchError(f"{path}: a site file is `key: value` pairs, with any of {', '.join(_SECTIONS)}.")
    return data or {}, lines
