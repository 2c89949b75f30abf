"""Reads YAML without YAML's own guesses about types.

YAML would read `1:30:00` as 5400, `3.10` as 3.1 and `off` as false. Here a scalar becomes a number only if the number
prints exactly as it was typed. Everything else stays text until the schema says what type it has.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

from .errors import Key, LaunchError
from .scalars import quoted
from .typed import Plain

MAX_DEPTH = 32
MAX_EXPANDED_BYTES = 16 * 2**20

_MAX_BYTES = 4 * 2**20
_MAX_VALUES = 200_000
_MAX_KEY_LENGTH = 1024
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# A Markdown fence, or a Unicode space in a line's indentation or after a key.
_PASTE_ARTIFACT = r"^[ \t]*(```|[\xa0\u2000-\u200b\u202f\u3000])|^[ \t-]*[\w.-]+:[\xa0\u202f\u3000]"


def scalar(text: str) -> Plain:
    """What an unquoted scalar means: None, a number that prints as it was typed, or the text itself."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        with suppress(ValueError):
            number = float(text) if "." in text else int(text)
            if str(number) == text:
                return number
    return text


def read_file(path: Path) -> tuple[Plain, dict[Key, int]]:
    """As `read_text`, for a file in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"{path}: cannot read the file: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise LaunchError(f"{path}: a YAML file may be at most {_MAX_BYTES // 2**20} MiB. Is this the right file?")
    try:
        # YAML and JSON tell encodings apart in the same way. PyYAML would not recognize UTF-16 that has no mark.
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise LaunchError(f"{path}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return read_text(text, str(path))


def read_text(text: str, name: str) -> tuple[Plain, dict[Key, int]]:
    """The document, and the line number of each key in it. `name` is what error messages call the text."""
    if artifact := re.search(_PASTE_ARTIFACT, text, re.M):
        _refuse_paste_artifact(text, name, artifact)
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
        problem = "this holds control characters, which YAML forbids. Save it as plain text."
        raise LaunchError(f"{name}: {problem}") from None


def _refuse_paste_artifact(text: str, name: str, artifact: re.Match[str]) -> None:
    """Refuses what came along when a spec was copied from a web page, unless it is in a block or quoted string."""
    with suppress(yaml.YAMLError):
        for token in yaml.scan(text, yaml.SafeLoader):
            if getattr(token, "style", None) and token.start_mark.index < artifact.end() <= token.end_mark.index:
                return
    line = text.count("\n", 0, artifact.end()) + 1
    if artifact[1] == "```":
        raise LaunchError(f"{name}:{line}: this is a Markdown fence, and not YAML. Remove the lines with ```.")
    raise LaunchError(
        f"{name}:{line}: this has U+{ord(artifact[0][-1]):04X}, which looks like a space. Type a plain one."
    )


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


class _Anchor(NamedTuple):
    """An anchor's value with its measures, so that each alias counts towards the limits as a copy would."""

    value: Plain
    values: int
    characters: int
    depth: int


@dataclass
class _Reader:
    """Builds plain data from PyYAML's parser events, and records the line of each key."""

    name: str
    events: Iterator[yaml.Event]
    lines: dict[Key, int] = field(default_factory=dict)
    anchors: dict[str, _Anchor] = field(default_factory=dict)
    value_count: int = 0
    characters: int = 0
    # The greatest depth reached inside the value that is being read.
    deepest: int = 0

    def document(self) -> Plain:
        documents = []
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self.events), ())
                if value is not None:
                    documents.append(value)
                if len(documents) > 1:
                    raise self._error(event, "the file must be one document. Remove this `---`.")
        return documents[0] if documents else None

    def _error(self, event: yaml.Event, problem: str) -> LaunchError:
        return LaunchError(f"{self.name}:{_line(event)}: {problem}")

    def _value(self, event: yaml.Event, key: Key) -> Plain:
        count_before, characters_before, deepest_before = self.value_count, self.characters, self.deepest
        self.value_count += 1
        self.deepest = len(key)
        if self.value_count > _MAX_VALUES or len(key) > MAX_DEPTH:
            raise self._error(event, f"a file may hold {_MAX_VALUES} values, nested {MAX_DEPTH} deep. Split it up.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"*{event.anchor} has no &{event.anchor} before it. Quote it if it is text.")
            anchor = self.anchors[event.anchor]
            self.value_count += anchor.values
            self.characters += anchor.characters
            self.deepest = max(deepest_before, len(key) + anchor.depth)
            if self.value_count > _MAX_VALUES:
                raise self._error(event, f"the aliases expand to more than {_MAX_VALUES} values. Use fewer.")
            if self.characters > MAX_EXPANDED_BYTES or self.deepest > MAX_DEPTH:
                limits = f"{MAX_EXPANDED_BYTES // 2**20} MiB, or nest more than {MAX_DEPTH} deep"
                raise self._error(event, f"the aliases expand to more than {limits}. Use fewer.")
            return anchor.value
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag and event.tag.rpartition(":")[2] not in ("str", "int", "float", "bool"):
            raise self._error(event, f"YAML tags such as {event.tag} are not supported. Quote the value if it is text.")
        if isinstance(event, yaml.ScalarEvent):
            self.characters += len(event.value)
            is_text = event.tag.endswith(":str") if event.tag else event.style
            value: Plain = quoted(event.value) if is_text else event.value if event.tag else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = items = list[Plain]()
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                self.lines[*key, str(len(items))] = _line(item)
                items.append(self._value(item, (*key, str(len(items)))))
        else:
            value = self._mapping(key)
        if event.anchor:
            values, characters = self.value_count - count_before, self.characters - characters_before
            self.anchors[event.anchor] = _Anchor(value, values, characters, self.deepest - len(key))
        self.deepest = max(deepest_before, self.deepest)
        return value

    def _mapping(self, key: Key) -> dict[str, Plain]:
        mapping: dict[str, Plain] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text. Quote the value if it starts with a brace.")
            self.characters += len(event.value)
            if sum(map(len, key)) + len(event.value) > _MAX_KEY_LENGTH:
                raise self._error(event, f"a key and its parents may have {_MAX_KEY_LENGTH} characters. Shorten it.")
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
