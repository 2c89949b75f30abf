"""A spec as it was typed, and the interpolations that are plain enough to resolve without OmegaConf's parser.

That parser takes a millisecond for each point of a sweep. Whatever is not plain here, errors included, is left to it.
"""

import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from ..base.errors import BadValue, Key

type Written = dict[str, Any]

MOST_EXPANDED = 16 * 2**20
MOST_CHAINED = 64

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PLAIN = re.compile(rf"\$\{{(?:({_NAME}(?:\.{_NAME})*)|(output|oc\.env):({_NAME}))\}}")
# OmegaConf reads these arguments as other things than text.
_NOT_TEXT = ("null", "true", "false", "inf", "nan")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*)?(\.*)([\w.\[\]-]+)")
_ABSENT = object()


class NotPlain(Exception):
    pass


def flatten(mapping: Written) -> Written:
    flat: Written = {}
    for key, value in mapping.items():
        inner = flatten(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": item for name, item in inner.items()}
    return flat


def at(value: Any, key: Key, absent: Any = None) -> Any:
    for part in key:
        if not isinstance(value, dict) or part not in value:
            return absent
        value = value[part]
    return value


def names_in(written: Written, section: str) -> list[str]:
    if not isinstance(found := written.get(section), dict):
        return []
    return [*found, *flatten(found)] if section == "vars" else list(found)


@cache
def _pieces(text: str) -> tuple[Any, ...]:
    """Text, keys and the names of variables in lists. `${output:STEP}` stays as text."""
    pieces: list[Any] = []
    parts = _PLAIN.split(text)
    if "\\" in text or any("${" in part for part in parts[::4]):
        raise NotPlain
    for before, key, resolver, name in zip(*(parts[start::4] for start in range(4)), strict=False):
        if name and name.lower() in _NOT_TEXT:
            raise NotPlain
        pieces += [before, tuple(key.split(".")) if key else f"${{output:{name}}}" if resolver == "output" else [name]]
    return tuple(filter(None, [*pieces, parts[-1]]))


def _with_value(node: Any, key: list[str], value: Any) -> Any:
    if not key:
        return value
    if not isinstance(node, dict) or not re.fullmatch(r"[\w-]+", key[0]):
        raise NotPlain
    return node | {key[0]: _with_value(node.get(key[0], {}), key[1:], value)}


def plainly_resolved(written: Written, point: Mapping[str, Any], section: str | None = None) -> Any:
    """As `omega.resolved`, or else it raises `NotPlain`."""
    for name, value in point.items():
        written = _with_value(written, name.split("."), value)

    def resolve(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            if value.endswith("???") or depth > MOST_CHAINED:
                raise NotPlain
            if "${" not in value:
                return value
            parts = [fill(piece, depth) for piece in _pieces(value)]
            if len(parts) > 1 and not all(type(part) in (str, int, float) for part in parts):
                raise NotPlain
            return parts[0] if len(parts) == 1 else "".join(map(str, parts))
        if isinstance(value, dict):
            return {name: resolve(item, depth) for name, item in value.items()}
        return [resolve(item, depth) for item in value] if isinstance(value, list) else value

    def fill(piece: Any, depth: int) -> Any:
        if isinstance(piece, str):
            return piece
        found = at(written, piece, _ABSENT) if isinstance(piece, tuple) else os.environ.get(piece[0], _ABSENT)
        if found is _ABSENT:
            raise NotPlain
        return resolve(found, depth + 1) if isinstance(piece, tuple) else found

    return resolve(written if section is None else written.get(section), 0)


def check_expansion(written: Written) -> None:
    """A few lines that each name the last one twice would fill any memory, and a circle would never end."""
    sizes: dict[Key, int] = {}

    def size(value: Any, key: Key, chain: tuple[Key, ...]) -> int:
        if key in sizes:
            return sizes[key]
        if key in chain:
            raise BadValue(key, "this value's ${...} lead back to itself. Break the circle.")
        if len(chain) > 2 * MOST_CHAINED:
            raise BadValue(chain[0], f"${{...}} may lead through {MOST_CHAINED} other values. Use fewer.")
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            total = sum(1 + size(item, (*key, str(name)), (*chain, key)) for name, item in items)
        else:
            total = len(str(value))
            for dots, name in _REFERENCE.findall(value) if isinstance(value, str) and "${" in value else ():
                target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
                if (found := _item(written, target)) is not _ABSENT and f"\\${{{dots}{name}" not in value:
                    total += size(found, target, (*chain, key))
        if total > MOST_EXPANDED:
            raise BadValue(key, f"its ${{...}} expand to more than {MOST_EXPANDED // 2**20} MiB. Use fewer.")
        sizes[key] = total
        return total

    for name, section in written.items():
        size(section, (name,), ())


def _item(value: Any, key: Key) -> Any:
    for part in key:
        is_index = isinstance(value, list) and part.isdecimal() and int(part) < len(value)
        value = value[int(part)] if is_index else at(value, (part,), _ABSENT)
    return value if key else _ABSENT
