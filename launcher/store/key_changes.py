"""Saying why a task's key is not the one that it had before: which setting, file or package differs."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..base.errors import BadValue
from ..base.files import read_json, write_json
from ..base.typed import unstructure
from .digests import digest_of
from .home import Home
from .keys import CacheKey, Part

FORMAT = 1

# A longer part, such as a project's files, is stored once for all the keys that share it.
_MOST_VALUES_INLINE = 32
_MOST_NAMED = 3
_LONGEST_VALUE_SHOWN = 40


def save_parts(home: Home, key: CacheKey) -> None:
    stored: list[tuple[str, Mapping[str, object] | str]] = []
    for kind, values in key.parts:
        if len(values) <= _MOST_VALUES_INLINE:
            stored.append((kind, values))
            continue
        stored.append((kind, name := digest_of(values)))
        if not (home.digests / name).exists():
            write_json(home.digests / name, values)
    write_json(home.cache / f"{key.name}.parts", {"format": FORMAT, "parts": stored})


def load_parts(home: Home, key: str) -> list[Part] | None:
    """None if they were never saved, or have been removed."""
    with suppress(OSError, ValueError, TypeError, KeyError, BadValue):
        return [
            (kind, read_json(dict[str, object], home.digests / values) if isinstance(values, str) else values)
            for kind, values in json.loads((home.cache / f"{key}.parts").read_bytes())["parts"]
        ]
    return None


def describe_changes(before: Sequence[Part], after: Sequence[Part]) -> str:
    """As in "setting samples was 24 and is 32, file train.py differs". Empty if nothing differs."""
    old, new = _by_kind(before), _by_kind(after)
    changes = [
        _change(kind, name, old[kind], new[kind])
        for kind in {**new, **old}
        for name in new[kind] | old[kind]
        if name not in old[kind] or name not in new[kind] or old[kind][name] != new[kind][name]
    ]
    return name_some(changes)


def name_some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f", and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _by_kind(parts: Sequence[Part]) -> dict[str, dict[str, object]]:
    merged: dict[str, dict[str, object]] = defaultdict(dict)
    for kind, values in parts:
        merged[kind] |= unstructure(values)
    return merged


def _change(kind: str, name: str, old: Mapping[str, object], new: Mapping[str, object]) -> str:
    subject = f"{kind} {name}".strip()
    if name not in old or name not in new:
        return f"{subject} is {'new' if name in new else 'gone'}"
    if kind == "step":
        return f"{subject} has run again"
    was, now = (value if isinstance(value, str) else json.dumps(value) for value in (old[name], new[name]))
    is_shown = kind != "file" and max(len(was), len(now)) <= _LONGEST_VALUE_SHOWN
    return f"{subject} was {was} and is {now}" if is_shown else f"{subject} differs"
