"""Converts between plain data and frozen dataclasses, for specs, lane settings and stored records.

A scalar may arrive as the text that the user typed, and the field's type decides what that text means. A class can
change how it is converted. With a `parse` class method, it is read from text and written with `str`. With
`takes_dotted_keys`, it reads `a.b: 1` as `a: {b: 1}`. With `former_names`, it reads records that were stored before a
field was renamed.
"""

from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NewType, TypeAliasType, Union, get_args, get_origin, get_type_hints

from .errors import BadValue, Key, LaunchError, suggest
from .scalars import Quoted, as_boolean, as_number, by_its_look

# The start of a reference to a step's output. It stays in the value until the worker knows the folder.
OUTPUT_PREFIX = "${output:"
# What a spec's `${output}` is stored as. The text `${output}` itself may be a shell's variable, written `\${output}`.
THIS_STEP = "."
OWN_OUTPUT = f"{OUTPUT_PREFIX}{THIS_STEP}}}"

# What YAML and JSON can hold.
type Plain = str | int | float | bool | list[Plain] | dict[str, Plain] | None

_SCALAR_TYPES = {str, int, float, bool, NoneType}
# What builds each kind of collection from a list.
_COLLECTIONS: dict[object, Callable[[list[object]], object]] = {
    **dict.fromkeys((tuple, abc.Sequence, abc.Collection, abc.Iterable), tuple),
    **dict.fromkeys((list, abc.MutableSequence), list),
    **dict.fromkeys((set, abc.MutableSet), set),
    **dict.fromkeys((frozenset, abc.Set), frozenset),
}
_MAPPINGS = (dict, Mapping, abc.MutableMapping)


def structure[T](kind: type[T], value: object, key: Key = ()) -> T:
    """Validates plain data and builds a `kind` from it. `key` is where the data is in its document, for errors."""
    result: T = _structure(kind, value, key, is_setting=False)
    return result


def structure_settings[T](kind: type[T], value: object, key: Key = ()) -> T:
    """As `structure`, for a lane's settings. Where a type leaves a choice, a value is what it looks like."""
    result: T = _structure(kind, value, key, is_setting=True)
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
        return {
            name if type(name) is str else str(unstructure(name)): unstructure(item) for name, item in value.items()
        }
    if isinstance(value, set | frozenset):
        # A set's own order differs from one process to the next, and would change the cache key.
        return sorted(map(unstructure, value), key=repr)
    return [unstructure(item) for item in value]


@cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def type_name(annotation: object) -> str:
    """How a setting's type is described to users."""
    kind = _unalias(annotation)
    if get_origin(kind) in (Union, UnionType):
        return " or ".join(type_name(option) for option in get_args(kind) if option is not NoneType)
    if (get_origin(kind) or kind) in _COLLECTIONS:
        return "list"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return {str: "text", Path: "path", float: "number", int: "integer"}.get(kind) or str(
        getattr(kind, "__name__", kind)
    )


@cache
def typed_fields(kind: type) -> dict[str, tuple[Field[object], object]]:
    """Each field of a dataclass with its resolved annotation, by name."""
    try:
        hints = get_type_hints(kind)
    except NameError as error:
        fix = f"Import it at the top of {kind.__module__}."
        raise LaunchError(f"cannot read the annotations of {kind.__name__}: {error}. {fix}") from None
    return {field.name: (field, hints[field.name]) for field in fields(kind)}


def paths_in(value: object, key: Key = ()) -> Iterator[tuple[Key, Path]]:
    """Every `Path` inside a lane's settings, with its key."""
    if isinstance(value, Path):
        yield key, value
    elif is_dataclass(value):
        for field in fields(value):
            yield from paths_in(getattr(value, field.name), (*key, field.name))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from paths_in(name, key)
            yield from paths_in(item, (*key, str(name)))
    elif isinstance(value, list | tuple | set | frozenset):
        for index, item in enumerate(value if isinstance(value, list | tuple) else sorted(value, key=repr)):
            yield from paths_in(item, (*key, str(index)))


def _unalias(kind: object) -> Any:
    if hasattr(kind, "__metadata__"):
        return _unalias(get_args(kind)[0])
    if isinstance(kind, NewType):
        return _unalias(kind.__supertype__)
    return _unalias(kind.__value__) if isinstance(kind, TypeAliasType) else kind


def _structure(kind: Any, value: object, key: Key, is_setting: bool) -> Any:
    if kind is str and type(value) is str and "\0" not in value:
        return value
    if kind is Plain or (kind := _unalias(kind)) is Any or kind is object:
        return _untyped(value) if is_setting else value
    # `get_origin` and `get_args` are slow, and a large sweep comes here very often.
    origin = UnionType if type(kind) is UnionType else getattr(kind, "__origin__", kind)
    arguments = getattr(kind, "__args__", ())
    if origin in (Union, UnionType):
        return _union(arguments, value, key, is_setting)
    if origin in _COLLECTIONS:
        return _collection(origin, arguments, value, key, is_setting)
    if origin in _MAPPINGS:
        return _dict(*(arguments or (str, Any)), value=value, key=key, is_setting=is_setting)
    if isinstance(kind, type) and is_dataclass(kind) and not hasattr(kind, "parse"):
        return _dataclass(kind, _mapping(value, key), key, is_setting)
    if value is None and (kind is NoneType or (origin is Literal and None in arguments)):
        return None
    if kind not in _SCALAR_TYPES:
        _require_supported(kind, key)
    if value is None or isinstance(value, Mapping | list | tuple):
        raise BadValue(key, f"expected one value and got {_describe(value)}. Put it in quotes if it is meant as text.")
    if is_setting and kind is float and type(value) is float:
        # A lane's own default may be infinite, although a spec's value may not.
        return value
    try:
        return _scalar(kind, str(value).lower() if isinstance(value, bool) else str(value))
    except ValueError as error:
        raise BadValue(key, str(error)) from None


def _is_supported(annotation: object) -> bool:
    kind = _unalias(annotation)
    if (origin := get_origin(kind) or kind) in (Union, UnionType):
        return any(_is_supported(option) for option in get_args(kind) if option is not NoneType)
    if origin in (*_SCALAR_TYPES, *_COLLECTIONS, *_MAPPINGS, Path, Literal, Any, object) or hasattr(kind, "parse"):
        return True
    return isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, Enum))


def _require_supported(kind: object, key: Key) -> None:
    if not _is_supported(kind):
        fix = "In the lane, use str, int, float, bool, Path, Literal, an enum, a dataclass, or collections of those."
        raise BadValue(key, f"a setting cannot have the type {getattr(kind, '__name__', kind)}. {fix}")


def _untyped(value: object) -> object:
    """A setting whose type says nothing, with each value taken by its look. The keys of a mapping stay text."""
    if isinstance(value, Mapping):
        return {name: _untyped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_untyped, value))
    return by_its_look(value) if isinstance(value, str) else value


def _collection(origin: type, arguments: tuple[object, ...], value: object, key: Key, is_setting: bool) -> object:
    if not isinstance(value, list | tuple):
        raise BadValue(key, f"expected a list, as in [a, b], and got {_describe(value)}.")
    if arguments == (str, ...) and all(type(item) is str and "\0" not in item for item in value):
        return tuple(value)
    is_fixed = origin is tuple and arguments and arguments[-1] is not ...
    if is_fixed and len(value) != len(arguments):
        names = ", ".join(map(type_name, arguments))
        raise BadValue(key, f"expected a list of {len(arguments)}, as [{names}], and got one of {len(value)}.")
    kinds = arguments if is_fixed else [arguments[0] if arguments else Any] * len(value)
    items = [_structure(kinds[index], item, (*key, str(index)), is_setting) for index, item in enumerate(value)]
    try:
        return _COLLECTIONS[origin](items)
    except TypeError:
        raise BadValue(
            key, "this is a set, which cannot hold lists or `key: value` pairs. Give single values."
        ) from None


def _dict(key_kind: object, item_kind: object, *, value: object, key: Key, is_setting: bool) -> object:
    if key_kind is str and item_kind is Plain and not is_setting:
        return {**_mapping(value, key)}
    result: dict[object, object] = {}
    for name, item in _mapping(value, key).items():
        typed_name = name if key_kind is str else _structure(key_kind, name, (*key, name), False)
        if typed_name in result:
            raise BadValue((*key, name), f"this sets {typed_name} a second time. Remove one.")
        result[typed_name] = _structure(item_kind, item, (*key, name), is_setting)
    return result


def _union(options: tuple[object, ...], value: object, key: Key, is_setting: bool) -> object:
    """Uses the first option that accepts the value. So `Path | str` gives a path if such a file exists."""
    if value is None and NoneType in options:
        return None
    candidates = [option for option in options if option is not NoneType]
    *earlier, last = _likeliest_first(candidates, value) if is_setting else candidates
    for option in earlier:
        with suppress(BadValue):
            return _structure(option, value, key, is_setting)
    return _structure(last, value, key, is_setting)


def _likeliest_first(options: list[object], value: object) -> list[object]:
    """Puts first the type that the value was written as, so that `str | int` gives 3 for 3, and text for '3'."""
    options = list(map(_unalias, options))
    if isinstance(value, Quoted):
        return sorted(options, key=lambda option: option in (bool, int, float))
    written = type(by_its_look(value) if isinstance(value, str) else value)
    likely: tuple[type, ...] = (int, float) if written is int else (written,) if written in (bool, float) else ()
    return [kind for kind in likely if kind in options] + options


def _mapping(value: object, key: Key) -> Mapping[str, object]:
    if value is not None and not isinstance(value, Mapping):
        raise BadValue(key, f"expected `key: value` pairs and got {_describe(value)}.")
    return value or {}


def _dataclass(kind: type, mapping: Mapping[str, object], key: Key, is_setting: bool) -> object:
    known_fields, former_names = typed_fields(kind), getattr(kind, "former_names", {})
    values = {}
    for stored_name, item in (_nested(mapping, key) if hasattr(kind, "takes_dotted_keys") else mapping).items():
        if (name := former_names.get(stored_name, stored_name)) not in known_fields:
            raise BadValue((*key, name), f"unknown key. {suggest(name, known_fields)}")
        field, field_type = known_fields[name]
        if not field.init or (item is None and field.default is None):
            continue
        values[name] = _structure(field_type, item, (*key, name), is_setting)
        _check_bounds(values[name], field.metadata, (*key, name))
    for name, (field, field_type) in known_fields.items():
        if name in values or not field.init:
            continue
        if is_setting and field.default is not None and field_type not in _SCALAR_TYPES:
            _require_supported(field_type, (*key, name))
        if field.default is MISSING and field.default_factory is MISSING:
            meaning = field.metadata.get("help", "it has no default")
            raise BadValue((*key, name), f"this key is required. Add it: {meaning}.")
    try:
        return kind(**values)
    except ValueError as error:
        raise BadValue(key, str(error)) from None


def _nested(mapping: Mapping[str, object], key: Key) -> dict[str, dict[str, object]]:
    """Turns `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    nested: dict[str, dict[str, object]] = {}
    for name, item in mapping.items():
        outer, _, inner = name.partition(".")
        nested.setdefault(outer, {}).update({inner: item} if inner else _mapping(item, (*key, name)))
    return nested


def _check_bounds(value: object, metadata: Mapping[str, float | None], key: Key) -> None:
    if not metadata or not isinstance(value, int | float):
        return
    minimum, maximum = metadata.get("minimum"), metadata.get("maximum")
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
        return as_boolean(text)
    if kind in (int, float):
        return as_number(kind, text)
    if kind is Path:
        return _path(text)
    if hasattr(kind, "parse"):
        return kind.parse(text)
    choices = {str(unstructure(choice)): choice for choice in get_args(kind) or ([None] if kind is NoneType else kind)}
    if text in choices:
        return choices[text]
    for name, choice in (*choices.items(), *getattr(kind, "__members__", {}).items()):
        if name.casefold() == text.strip().casefold():
            return choice
    raise ValueError(f"{text!r} is not a choice. {suggest(text, choices)}")


def _path(text: str) -> Path:
    if OWN_OUTPUT in text:
        raise ValueError("this setting is a path to read, and ${output} is the task's own folder. Use ${output:STEP}.")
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
