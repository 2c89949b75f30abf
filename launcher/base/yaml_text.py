"""Reading YAML without letting it change a value.

YAML would read `1:30:00` as 5400, `3.10` as 3.1 and `off` as false. Here a scalar becomes a number only if the number
prints as it was typed. The rest stays text, until the schema says what it is.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from .errors import Key, LaunchError

_MOST_BYTES = 4 * 2**20
_MOST_VALUES = 200_000
_MOST_DEPTH = 32
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def scalar(text: str) -> Any:
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        with suppress(ValueError):
            number = float(text) if "." in text else int(text)
            if str(number) == text:
                return number
    return text


def read_file(path: Path) -> tuple[Any, dict[Key, int]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"{path}: cannot read the file: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise LaunchError(f"{path}: a YAML file may be at most {_MOST_BYTES // 2**20} MiB. Is this the right file?")
    has_mark = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8-sig")
    try:
        text = data.decode("utf-16" if has_mark else unmarked)
    except UnicodeError:
        raise LaunchError(f"{path}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return read_text(text, str(path))


def read_text(text: str, name: str) -> tuple[Any, dict[Key, int]]:
    """The document, and the line of each key in it."""
    if slip := re.search(
        r"^[ \t]*(```|[\xa0\u2000-\u200b\u202f\u3000])|^[ \t-]*[\w.-]+:[\xa0\u202f\u3000]", text, re.M
    ):
        _check_not_pasted(text, name, slip)
    try:
        reader = _Reader(name, yaml.parse(text, _LOADER))
        return reader.document(), reader.lines
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.split("\n")[number : number + 1])
        hint = " Indent with spaces, not tabs." if "\t" in line else ""
        hint += ' Inside [...] or {...}, put "${...}" in quotes.' if "${" in line else ""
        raise LaunchError(f"{name}:{number + 1}: this is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise LaunchError(
            f"{name}: this holds control characters, which YAML forbids. Save it as plain text."
        ) from None


def _check_not_pasted(text: str, name: str, slip: re.Match[str]) -> None:
    """What comes along when a spec is copied from a page. Inside a block or quoted text it is only text."""
    with suppress(yaml.YAMLError):
        for token in yaml.scan(text, yaml.SafeLoader):
            if getattr(token, "style", None) and token.start_mark.index < slip.end() <= token.end_mark.index:
                return
    line = text.count("\n", 0, slip.end()) + 1
    if slip[1] == "```":
        raise LaunchError(f"{name}:{line}: this is a Markdown fence, and not YAML. Remove the lines with ```.")
    raise LaunchError(f"{name}:{line}: this has U+{ord(slip[0][-1]):04X}, which looks like a space. Type a plain one.")


def _line(event: Any) -> int:
    return event.start_mark.line + 1


@dataclass
class _Reader:
    name: str
    events: Iterator[Any]
    lines: dict[Key, int] = field(default_factory=dict)
    # With each anchored value, how many values it holds, so that aliases count towards the limit.
    anchors: dict[str, tuple[Any, int]] = field(default_factory=dict)
    count: int = 0

    def document(self) -> Any:
        documents = []
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self.events), ())
                if value is not None:
                    documents.append(value)
                if len(documents) > 1:
                    raise self._error(event, "the file must be one document. Remove this `---`.")
        return documents[0] if documents else None

    def _error(self, event: Any, problem: str) -> LaunchError:
        return LaunchError(f"{self.name}:{_line(event)}: {problem}")

    def _value(self, event: Any, key: Key) -> Any:
        before = self.count
        self.count += 1
        if self.count > _MOST_VALUES or len(key) > _MOST_DEPTH:
            raise self._error(event, f"a file may hold {_MOST_VALUES} values, nested {_MOST_DEPTH} deep. Split it up.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"*{event.anchor} has no &{event.anchor} before it. Quote it if it is text.")
            value, size = self.anchors[event.anchor]
            self.count += size
            if self.count > _MOST_VALUES:
                raise self._error(event, f"the aliases expand to more than {_MOST_VALUES} values. Use fewer.")
            return value
        if event.tag and event.tag.rpartition(":")[2] not in ("str", "int", "float", "bool"):
            raise self._error(event, f"YAML tags such as {event.tag} are not supported. Quote the value if it is text.")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*key, str(len(value)))))
        else:
            value = self._mapping(key)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.count - before)
        return value

    def _mapping(self, key: Key) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text. Quote the value if it starts with a brace.")
            if event.value in mapping:
                raise self._error(event, f"{'.'.join((*key, event.value))} is set twice. Remove one.")
            self.lines[*key, event.value] = _line(event)
            mapping[event.value] = self._value(next(self.events), (*key, event.value))
        bases = mapping.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self._error(event, "`<<` takes a mapping or a list of them, as in `<<: *defaults`.")
            mapping = base | mapping
        return mapping
