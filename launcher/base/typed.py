"""Converts between plain data and frozen dataclasses, for specs, lane settings and stored records.

A scalar may arrive as the text that the user typed, and the field's type decides what that text means. A class can
change how it is converted. With a `parse` class method, it is read from text and written with `str`. With
`takes_dotted_keys`, it reads `a.b: 1` as `a: {b: 1}`. With `former_names`, it reads records that were stored before a
field was renamed.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from decimal import Decimal, InvalidOperation
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from .errors import BadValue, Key, suggest

# The start of a reference to a step's output. It stays in the value until the worker knows the folder.
OUTPUT_PREFIX = "${output:"

# What YAML and JSON can hold.
type Plain = str | int | float | bool | list[Plain] | dict[str, Plain] | None

_SCALAR_TYPES = {str, int, float, bool, NoneType}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def structure[T](kind: type[T], value: object, key: Key = ()) -> T:
    """Validates plain data and builds a `kind` from it. `key` is where the data is in its document, for errors."""
    result: T = _structure(kind, value, key)
    return result


def unstructure(value: Any) -> Any:
    """The reverse of `structure`. A dataclass becomes a dict, unless it has a `parse` method and so becomes text."""
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Path) or hasattr(value, "parse"):
        return str(value)
    if is_dataclass(value):
        kind: type = type(value)
        return {name: unstructure(getattr(value, name)) for name in _field_names(kind)}
    if isinstance(value, Mapping):
        return {name: unstructure(item) for name, item in value.items()}
    return [unstructure(item) for item in value]


@cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def type_name(annotation: object) -> str:
    """How a setting's type is described to users."""
    kind = _unalias(annotation)
    if get_origin(kind) in (Union, UnionType):
        return " or ".join(type_name(option) for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) in (tuple, list):
        return "list"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return {str: "text", Path: "path", float: "number", int: "integer"}.get(kind) or str(kind.__name__)


@cache
def typed_fields(kind: type) -> dict[str, tuple[Field[object], object]]:
    """Each field of a dataclass with its resolved annotation, by name."""
    hints = get_type_hints(kind)
    return {field.name: (field, hints[field.name]) for field in fields(kind)}


def _unalias(kind: object) -> Any:
    return _unalias(kind.__value__) if isinstance(kind, TypeAliasType) else kind


def _structure(kind: Any, value: object, key: Key) -> Any:
    if kind is str and type(value) is str and "\0" not in value:
        return value
    if kind is Plain or (kind := _unalias(kind)) is Any or kind is object:
        return value
    origin, arguments = (None, ()) if type(kind) is type else (get_origin(kind), get_args(kind))
    if origin in (Union, UnionType):
        return _union(arguments, value, key)
    if origin in (tuple, list):
        if not isinstance(value, list | tuple):
            raise BadValue(key, f"expected a list, as in [a, b], and got {_describe(value)}.")
        return origin(_structure(arguments[0], item, (*key, str(index))) for index, item in enumerate(value))
    if origin in (dict, Mapping):
        return {name: _structure(arguments[1], item, (*key, name)) for name, item in _mapping(value, key).items()}
    if isinstance(kind, type) and is_dataclass(kind) and not hasattr(kind, "parse"):
        return _dataclass(kind, _mapping(value, key), key)
    if value is None or isinstance(value, Mapping | list | tuple):
        raise BadValue(key, f"expected one value and got {_describe(value)}. Put it in quotes if it is meant as text.")
    try:
        return _scalar(kind, str(value).lower() if isinstance(value, bool) else str(value))
    except ValueError as error:
        raise BadValue(key, str(error)) from None


def _union(options: tuple[object, ...], value: object, key: Key) -> object:
    """Uses the first option that accepts the value. So `Path | str` gives a path if such a file exists."""
    if value is None and NoneType in options:
        return None
    *earlier, last = (option for option in options if option is not NoneType)
    for option in earlier:
        with suppress(BadValue):
            return _structure(option, value, key)
    return _structure(last, value, key)


def _mapping(value: object, key: Key) -> Mapping[str, object]:
    if value is not None and not isinstance(value, Mapping):
        raise BadValue(key, f"expected `key: value` pairs and got {_describe(value)}.")
    return value or {}


def _dataclass(kind: type, mapping: Mapping[str, object], key: Key) -> object:
    known_fields, former_names = typed_fields(kind), getattr(kind, "former_names", {})
    values = {}
    for stored_name, item in (_nested(mapping, key) if hasattr(kind, "takes_dotted_keys") else mapping).items():
        if (name := former_names.get(stored_name, stored_name)) not in known_fields:
            raise BadValue((*key, name), f"unknown key. {suggest(name, known_fields)}")
        field, field_type = known_fields[name]
        values[name] = _structure(field_type, item, (*key, name))
        _check_bounds(values[name], field.metadata, (*key, name))
    for name, (field, _) in known_fields.items():
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            meaning = field.metadata.get("help", "it has no default")
            raise BadValue((*key, name), f"this key is required. Add it: {meaning}.")
    return kind(**values)


def _nested(mapping: Mapping[str, object], key: Key) -> dict[str, dict[str, object]]:
    """Turns `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    nested: dict[str, dict[str, object]] = {}
    for name, item in mapping.items():
        outer, _, inner = name.partition(".")
        nested.setdefault(outer, {}).update({inner: item} if inner else _mapping(item, (*key, name)))
    return nested


def _check_bounds(value: object, metadata: Mapping[str, float | None], key: Key) -> None:
    minimum, maximum = metadata.get("minimum"), metadata.get("maximum")
    if not isinstance(value, int | float):
        return
    if minimum is not None and value < minimum:
        raise BadValue(key, f"{value} is too small. Use {minimum} or more.")
    if maximum is not None and value > maximum:
        raise BadValue(key, f"{value} is too large. Use {maximum} or less.")


def _scalar(kind: Any, text: str) -> object:
    if kind is str:
        if "\0" in text:
            raise ValueError("text cannot hold a NUL character. Remove it.")
        return text
    if kind is bool:
        if text.strip().lower() not in _BOOLEANS:
            raise ValueError(f"expected true or false and got {text!r}.")
        return _BOOLEANS[text.strip().lower()]
    if kind in (int, float):
        return _number(kind, text)
    if kind is Path:
        return _path(text)
    if hasattr(kind, "parse"):
        return kind.parse(text)
    choices = {str(choice): choice for choice in get_args(kind)} or {str(member.value): member for member in kind}
    for name, choice in choices.items():
        if name.casefold() == text.strip().casefold():
            return choice
    raise ValueError(f"{text!r} is not a choice. {suggest(text, choices)}")


def _number(kind: type[int | float], text: str) -> int | float:
    with suppress(InvalidOperation, ValueError):
        number = Decimal(text)
        if math.isfinite(number) and (kind is float or number == number.to_integral_value()):
            return kind(number)
    raise ValueError(f"expected {'a whole number' if kind is int else 'a number'} and got {text!r}.")


def _path(text: str) -> Path:
    if text.startswith(OUTPUT_PREFIX):
        return Path(text)
    with suppress(OSError, RuntimeError):
        if text and (path := Path(text).expanduser()).exists():
            return path.absolute()
    raise ValueError(f"there is no file or folder {text!r}. A relative path starts from {Path.cwd()}.")


def _describe(value: object) -> str:
    if value is None:
        return "nothing"
    return "`key: value` pairs" if isinstance(value, Mapping) else "a list" if isinstance(value, list) else repr(value)
