"""Resolves the simple interpolations without OmegaConf: `${a.b}`, `${oc.env:NAME}` and the references to outputs.

OmegaConf is slow to import, and its parser takes a millisecond for each point of a sweep. Anything else, and every
mistake, raises `NeedsOmegaConf`. tests/launcher/spec/test_fast_interpolation.py checks that the two agree.
"""

import os
import re
from collections.abc import Mapping
from functools import cache

from ..base.scalars import Quoted
from ..base.typed import OUTPUT_PREFIX, OWN_OUTPUT, Plain
from .expansion_limits import MAX_CHAIN_LENGTH
from .gathers import is_gather
from .tree import RawSpec, value_at

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_GATHER = r"(?:outputs|best):[A-Za-z_][\w./:-]*(?:,[A-Za-z_][\w./:-]*)*"
_SIMPLE = re.compile(rf"(\$\{{(?:{_NAME}(?:\.{_NAME})*|(?:output|oc\.env):{_NAME}|{_GATHER})\}})", re.A)
# OmegaConf reads these arguments of a resolver as None, booleans and numbers, and not as names.
_KEYWORD_ARGUMENT = re.compile(r"[:,](null|true|false|inf|nan)[,}]", re.I)
_PLAIN_KEY = re.compile(r"[\w-]+")
_ENV_PREFIX = "${oc.env:"
# OmegaConf's marker for a value that the user has yet to give.
_MISSING = "???"


class NeedsOmegaConf(Exception):
    """The spec uses something that only OmegaConf can resolve, or has a mistake for OmegaConf to explain."""


def resolve(spec: RawSpec, point: Mapping[str, Plain], section: str | None = None) -> Plain:
    """Returns what `omegaconf_adapter.resolve` would, or raises `NeedsOmegaConf`."""
    tree: Plain = spec
    for name, value in point.items():
        tree = _with_value(tree, name.split("."), value)

    def resolve_value(value: Plain, depth: int) -> Plain:
        if isinstance(value, str):
            if "${" in value:
                parts = [resolve_piece(piece, depth) for piece in _pieces(value)]
                if len(parts) > 1 and not all(type(part) in (str, Quoted, int, float) for part in parts):
                    raise NeedsOmegaConf
                # A value that is a single reference keeps the type of what it refers to.
                value = parts[0] if len(parts) == 1 else "".join(map(str, parts))
            if isinstance(value, str) and value.endswith(_MISSING):
                raise NeedsOmegaConf
            return value
        if isinstance(value, dict):
            return {name: resolve_value(item, depth) for name, item in value.items()}
        return [resolve_value(item, depth) for item in value] if isinstance(value, list) else value

    def resolve_piece(piece: str, depth: int) -> Plain:
        # A reference to an output stays as it is until the worker knows the folder.
        if not piece.startswith("${") or piece.startswith(OUTPUT_PREFIX):
            return piece
        if is_gather(piece[2:]):
            return OUTPUT_PREFIX + piece[2:]
        if piece == "${output}":
            return OWN_OUTPUT
        if piece.startswith(_ENV_PREFIX):
            if (text := os.environ.get(piece[len(_ENV_PREFIX) : -1], _MISSING)).endswith(_MISSING):
                raise NeedsOmegaConf
            return text
        if depth >= MAX_CHAIN_LENGTH:
            raise NeedsOmegaConf
        return resolve_value(value_at(tree, tuple(piece[2:-1].split(".")), _MISSING), depth + 1)

    selected = value_at(tree, () if section is None else (section,), None)
    return resolve_value(selected, 0)


@cache
def _pieces(text: str) -> tuple[str, ...]:
    """Splits text into literal pieces and simple interpolations."""
    pieces = _SIMPLE.split(text)
    if "\\" in text or _KEYWORD_ARGUMENT.search(text) or any("${" in literal for literal in pieces[::2]):
        raise NeedsOmegaConf
    return tuple(filter(None, pieces))


def _with_value(tree: Plain, key: list[str], value: Plain) -> Plain:
    """A copy of `tree` with `value` at `key`. Only the dicts along the key are copied."""
    if not key:
        # OmegaConf refuses a malformed interpolation even in a value that the sweep replaces.
        if "${" in (text := str(tree)) and "${" in _SIMPLE.sub("", text):
            raise NeedsOmegaConf
        return value
    if not isinstance(tree, dict) or not _PLAIN_KEY.fullmatch(key[0]):
        raise NeedsOmegaConf
    return tree | {key[0]: _with_value(tree.get(key[0], {}), key[1:], value)}
