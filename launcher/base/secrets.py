"""The secrets that this process knows of, and hiding their values.

Whatever reads a spec or a run's record declares its secrets here. Whatever writes a record or prints then hides them.
"""

import binascii
import json
import os
import re
from collections.abc import Iterable
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus

MARK = "[secret]"

# A shorter value is likely to be in a spec or a message by chance.
_SHORTEST = 6
# Of a secret with several lines, such as a private key, a line of this length is a secret by itself.
_SHORTEST_LINE = 20

_LIKELY = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)$")
_SHORTEST_LIKELY = 12

_declared: set[str] = set()


def declare(names: Iterable[str]) -> None:
    _declared.update(names)


def values_of(names: Iterable[str]) -> frozenset[str]:
    """The values of those of the variables that are set."""
    return frozenset(filter(None, map(os.environ.get, names)))


def spellings(value: str) -> set[str]:
    """The value itself, and as it looks in a URL, in JSON, in Python's `repr` and in base64."""
    if len(value) < _SHORTEST:
        return {value}
    data, in_json = os.fsencode(value), json.dumps(value)[1:-1]
    found = {value, value.strip(), " ".join(value.split()), repr(value)[1:-1]}
    found |= {in_json, in_json.replace("/", r"\/"), json.dumps(value, ensure_ascii=False)[1:-1]}
    found |= {quote(data), quote(data, safe=""), quote_plus(data)}
    found |= {line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST_LINE}
    # Inside a longer text, as in `user:TOKEN`, it starts at any of three offsets. Its ends mix with their neighbours.
    for offset in range(3):
        encoded = binascii.b2a_base64(bytes(offset) + data, newline=False).decode()
        middle = encoded[(0, 2, 3)[offset] : (offset + len(data)) * 4 // 3]
        found |= {middle, middle.replace("+", "-").replace("/", "_")}
    return {spelling for spelling in found if len(spelling) >= _SHORTEST}


def is_in(name: str, text: str) -> bool:
    """Whether the text holds the value of this variable."""
    pattern = _pattern(values_of([name]), with_short=False)
    return pattern is not None and any(match[0] != MARK for match in pattern.finditer(text))


def hide(text: str) -> str:
    """For the launcher's own text. A value that is part of the working folder's path, as a user name may be, stays."""
    if not _declared:
        return text
    folders = os.environ.get("PWD", "") + os.environ.get("LAUNCH_HOME", "")
    pattern = _pattern(frozenset(value for value in values_of(_declared) if value not in folders), with_short=False)
    return pattern.sub(MARK, text) if pattern else text


def hide_in_childs_text(text: str) -> str:
    """Also hides a short value, where it stands as a word by itself."""
    pattern = _pattern(values_of(_declared), with_short=True) if _declared else None
    return pattern.sub(MARK, text) if pattern else text


def hide_likely_secrets(text: str) -> str:
    """For text that no job reads. It also hides what variables such as HF_TOKEN hold, though no spec names them."""
    likely = frozenset(
        value for value in values_of(filter(_LIKELY.search, os.environ)) if len(value) >= _SHORTEST_LIKELY
    )
    pattern = _pattern(likely, with_short=False)
    text = hide_in_childs_text(text)
    return pattern.sub(MARK, text) if pattern else text


def hide_in(data: Any) -> Any:
    """Plain data with `hide` applied to all its text, and to its keys."""
    if not _declared:
        return data
    if isinstance(data, dict):
        return {hide_in(key): hide_in(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [hide_in(item) for item in data]
    return hide(data) if isinstance(data, str) else data


@cache
def _pattern(values: frozenset[str], *, with_short: bool) -> re.Pattern[str] | None:
    long = {spelling for value in values if len(value) >= _SHORTEST for spelling in spellings(value)}
    short = [rf"(?<![\w.]){re.escape(value)}(?!\.?\w)" for value in values if with_short and len(value) < _SHORTEST]
    # The mark matches as itself, so that hiding twice changes nothing.
    choices = [*map(re.escape, sorted({MARK, *long}, key=len, reverse=True)), *short]
    return re.compile("|".join(choices)) if long or short else None
