"""Parses, merges and writes XLA_FLAGS, with the same syntax and precedence as XLA."""

import re
from collections.abc import Mapping
from pathlib import Path

# If one of these flags is repeated, XLA merges the comma-separated values. For any other flag, the last value wins.
_LIST_FLAGS = ("xla_backend_extra_options", "xla_disable_hlo_passes")
_BOOLEANS = {None: "true", "true": "true", "1": "true", "false": "false", "0": "false"}
_FLAG = re.compile(
    r"""--(?P<name>\w+)(?:=(?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'|(?P<bare>(?!["'])\S*)))?(?:\s+|\Z)""",
    re.S | re.A,
)

# Values by flag name, without the dashes. A flag that is given with no value maps to None.
type Flags = Mapping[str, str | None]


def inline_file(text: str) -> str:
    """XLA treats a value that does not start with a dash as a file name. Returns that file's flags, or else `text`."""
    if not text.strip() or text.lstrip().startswith("-"):
        return text
    try:
        return Path(text).read_text()
    except (OSError, ValueError):
        raise ValueError(f"{text!r} is neither flags nor a readable file of them. Start each flag with `--`.") from None


def parse(text: str) -> Flags:
    flags: Flags = {}
    rest = text.lstrip(" \t\r\n\f\v")
    while rest:
        match = _FLAG.match(rest)
        if match is None:
            # XLA stops at such a word, and drops every later flag without saying so.
            raise ValueError(
                f'{rest.split(" ")[0]!r} is not a flag. Write --name=value or --name="a b", with spaces between flags.'
            )
        double = match["double"] and re.sub(r"\\(.)", r"\1", match["double"], flags=re.S)
        value = next((value for value in (double, match["single"], match["bare"]) if value is not None), None)
        flags = merge(flags, {match["name"]: value})
        rest = rest[match.end() :]
    return flags


def merge(earlier: Flags, later: Flags) -> Flags:
    merged = {**earlier, **later}
    for name in _LIST_FLAGS:
        if name in earlier and name in later:
            merged[name] = ",".join((_items(earlier[name]) | _items(later[name])).values())
    return merged


def without(flags: Flags, own: Flags) -> Flags:
    """Removes from `flags` every flag, and every item of a list flag, that `own` also sets."""
    remaining = {name: value for name, value in flags.items() if name not in own}
    for name in _LIST_FLAGS:
        if name in flags and name in own:
            taken = _items(own[name])
            if items := [item for key, item in _items(flags[name]).items() if key not in taken]:
                remaining[name] = ",".join(items)
    return remaining


def settings(flags: Flags) -> dict[str, str]:
    """The flags in a form that can be compared: one entry for each item of a list flag, and booleans normalized."""
    found: dict[str, str] = {}
    for name, value in flags.items():
        if name in _LIST_FLAGS:
            found |= {f"--{name}={key}": item for key, item in _items(value).items()}
        else:
            found[f"--{name}"] = _BOOLEANS.get(value and value.lower(), str(value))
    return found


def _items(value: str | None) -> dict[str, str]:
    """The items of a list flag by key: "a=1,b" gives {"a": "a=1", "b": "b"}."""
    return {item.partition("=")[0]: item for item in (value or "").split(",") if item}


def render(flags: Flags) -> str:
    def quoted(value: str) -> str:
        return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"' if re.search(r"""[\s"']""", value) else value

    return " ".join(f"--{name}" if value is None else f"--{name}={quoted(value)}" for name, value in flags.items())
