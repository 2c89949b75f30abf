"""What the text of one value means: under a given type, or by its own look where no type says."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# A number in decimal notation. Leading zeros, as in 007, make it text.
_NUMBER = re.compile(r"[-+]?(?:(?P<whole>0|[1-9]\d*)|(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)", re.A)
_MAY_BE_A_NUMBER = re.compile(r"[-+]?[\d_.][\d_.eE+-]*")


class Quoted(str):
    """Text that looks like a number or a boolean, but was written in quotes. It stays text wherever text is allowed."""

    __slots__ = ()

    def __repr__(self) -> str:
        # Steps are told apart by their `repr`, so this must differ from that of the same text without quotes.
        return json.dumps(self)


def quoted(text: str) -> str:
    """Marks the text as `Quoted` if it could be taken for anything else."""
    word = text.strip().lower()
    return Quoted(text) if word in _BOOLEANS or _MAY_BE_A_NUMBER.fullmatch(word) else text


def by_its_look(text: str) -> str | bool | int | float:
    """Unquoted `true` and `false` as booleans, and numbers as numbers. All else, such as `off` or `007`, is text."""
    if isinstance(text, Quoted):
        return str(text)
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return _BOOLEANS[text.lower()]
    if (match := _NUMBER.fullmatch(text)) and math.isfinite(float(text)):
        return int(text) if match["whole"] else float(text)
    return text


def as_boolean(text: str) -> bool:
    if text.strip().lower() not in _BOOLEANS:
        raise ValueError(f"expected true or false and got {text!r}.")
    return _BOOLEANS[text.strip().lower()]


def as_number(kind: type[int | float], text: str) -> int | float:
    with suppress(InvalidOperation, ValueError):
        number = Decimal(text)
        if math.isfinite(number) and (kind is float or number == number.to_integral_value()):
            return kind(number)
    raise ValueError(f"expected {'a whole number' if kind is int else 'a number'} and got {text!r}.")
