"""Reading the text that stands for several values, in Hydra's notation: `a,b`, `choice(a,b)` and `range(3)`.

A mistake raises `ValueError`, whose message says how to fix it.
"""

import math
import re
from decimal import Decimal

from ..base.scalars import as_number

MAX_TASKS = 100_000

_CALL = re.compile(r"\s*([a-z_]+)\s*\((.*)\)\s*", re.S)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
# Hydra's other ways to write a sweep. Passed on as they are, they would give one task where many were meant.
_UNSUPPORTED = re.compile(r"\s*(?:(interval|glob|sort|shuffle|tag)\(|(int|float|bool|str)\(.*[,(]).*\)\s*", re.S)


def split_values(text: str) -> list[str]:
    """Splits at each comma that is not in brackets, in quotes or after a backslash. The parts keep all of those."""
    parts, start, closers, index = [], 0, list[str](), 0
    while index < len(text):
        character, is_quoted = text[index], closers[-1:] in (["'"], ['"'])
        if character == "\\":
            index += 1
        elif closers and character == closers[-1]:
            closers.pop()
        elif is_quoted:
            pass
        elif character in _CLOSERS:
            closers.append(_CLOSERS[character])
        # An apostrophe inside a word opens nothing.
        elif character in "'\"" and text[:index].rstrip()[-1:] in ("", *",:([{"):
            closers.append(character)
        elif character == "," and not closers:
            parts.append(text[start:index].strip())
            start = index + 1
        index += 1
    if closers and (parts or "," in text):
        raise ValueError(f"{text!r} lacks a closing {closers[-1]}. Add it.")
    return [*parts, text[start:].strip()]


def call_in(text: str) -> tuple[str, list[str]] | None:
    """The name and the arguments, if the text is one call such as `range(1,5)`."""
    if len(split_values(text)) > 1 or not (call := _CALL.fullmatch(text)):
        return None
    return call[1], split_values(call[2])


def swept_values(text: str) -> list[str] | None:
    """The text of each value, or None if this is one value and no sweep."""
    name, arguments = call_in(text) or (None, split_values(text))
    if name and (unsupported := _UNSUPPORTED.fullmatch(text)):
        function = unsupported[1] or unsupported[2]
        raise ValueError(f"{function}(...) cannot be swept. List the values, as in a,b,c, or use range(START,STOP).")
    if name == "range":
        return _range(arguments)
    if name != "choice" and (name or len(arguments) == 1):
        return None
    if "" in arguments:
        raise ValueError(f"{text!r} has an empty value. Remove the extra comma, or write '' for empty text.")
    return arguments


def _range(arguments: list[str]) -> list[str]:
    """As Python's, and also with fractions, which are counted in decimal so that 0.3 stays 0.3."""
    if not 1 <= len(arguments) <= 3 or "" in arguments:
        raise ValueError("write range(STOP), range(START,STOP) or range(START,STOP,STEP).")
    for argument in arguments:
        as_number(float, argument)
    start, stop, step = map(Decimal, ["0", *arguments, "1"] if len(arguments) == 1 else [*arguments, "1"][:3])
    count = math.ceil((stop - start) / step) if float(step) else 0
    if count < 1:
        raise ValueError(f"range({','.join(arguments)}) has no values. It stops before STOP, and STEP must lead there.")
    if count > MAX_TASKS:
        raise ValueError(f"range({','.join(arguments)}) has more than the {MAX_TASKS} points that a run may have.")
    kind = int if all(re.fullmatch(r"[-+]?[\d_]+", argument) for argument in arguments) else float
    return [str(kind(start + index * step)) for index in range(count)]
