"""XLA_FLAGS, read as XLA reads it."""

import re
from collections.abc import Mapping
from pathlib import Path

# XLA merges repeats of these, where any other flag takes its last value.
_LIST_FLAGS = ("xla_backend_extra_options", "xla_disable_hlo_passes")
_FLAG = re.compile(
    r"""--(?P<name>\w+)(?:=(?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'|(?P<bare>(?!["'])\S*)))?(?:\s+|\Z)""",
    re.S | re.A,
)

# A flag with no value is None.
type Flags = Mapping[str, str | None]


def inline_file(text: str) -> str:
    """A value that does not start with a dash is the name of a file of flags."""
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
            items = f"{earlier[name] or ''},{later[name] or ''}".split(",")
            merged[name] = ",".join({item.partition("=")[0]: item for item in items if item}.values())
    return merged


def render(flags: Flags) -> str:
    def quoted(value: str) -> str:
        return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"' if re.search(r"""[\s"']""", value) else value

    return " ".join(f"--{name}" if value is None else f"--{name}={quoted(value)}" for name, value in flags.items())
