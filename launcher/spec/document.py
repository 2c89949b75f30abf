"""A spec before validation: its files and overrides merged by OmegaConf, and resolved at each point of its sweep."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ..base import yaml_text
from ..base.errors import BadValue, Key, LaunchError, suggest
from .written import NotPlain, Written, at, check_expansion, flatten, names_in, plainly_resolved

MOST_TASKS = 100_000

_MOST_EXTENDED = 32


def _omega() -> Any:
    """Importing OmegaConf takes a fifth of a short run, and a lone plain file does without it."""
    return import_module(".omega", __package__)


class Document:
    def __init__(self, path: Path | None, overrides: Sequence[str] = ()) -> None:
        self.path = path or Path("the command line")
        self._origins: dict[Key, str] = {}
        self._config: Written = {}
        self._pinned: set[str] = set()
        with self.locating_errors():
            if path is not None:
                self._merge_file(path, ())
            for override in overrides:
                self._override(override)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds the file and line, or the override, to an error about a key."""
        try:
            yield
        except BadValue as error:
            key = error.key
            # A step inherits the options of the spec, so the value may have been written there.
            if key[:1] == ("steps",) and key not in self._origins and len(key) > 3 and key[2:] in self._origins:
                key, error = key[2:], BadValue(key[2:], error.problem)
            written = at(self._config, key)
            if isinstance(written, str) and (source := re.fullmatch(r"\$\{(vars\.[\w.-]+)\}", written)):
                variable = tuple(source[1].split("."))
                if variable in self._origins and variable != key:
                    raise LaunchError(f"{self._origin(variable)}: {source[1]}, used as {error}") from None
            raise LaunchError(f"{self._origin(key)}: {error}") from None

    def pin(self, key: str) -> None:
        """Takes `key` out of the sweep, because the command line has set it."""
        self._pinned.add(key)

    def points(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each combination of sweep values, with the whole spec resolved at it."""
        check_expansion(self._config)
        axes = self._sweep()
        self._config.pop("sweep", None)
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            yield point, self._resolve(point)

    def _resolve(self, point: dict[str, Any], section: str | None = None) -> Any:
        try:
            return plainly_resolved(self._config, point, section)
        except NotPlain:
            return _omega().resolved(self._config, point, section)

    def _sweep(self) -> dict[str, list[Any]]:
        given = self._resolve({}, "sweep") or {}
        if not isinstance(given, dict):
            raise BadValue(("sweep",), "expected keys with lists of values, as in `vars.samples: [32, 128]`.")
        axes = {key: values for key, values in given.items() if values is not None and key not in self._pinned}
        for key, values in axes.items():
            if not isinstance(values, list) or not values:
                raise BadValue(("sweep", key), "expected a list of one value or more, as in [32, 128].")
            self._check_target(tuple(key.split(".")), ("sweep", key))
            self._origins[tuple(key.split("."))] = self._origin(("sweep", key))
        if (count := math.prod(map(len, axes.values()))) > MOST_TASKS:
            raise BadValue(
                ("sweep",), f"{count} points are more than the {MOST_TASKS} that a run may have. Split it up."
            )
        return axes

    def _merge_file(self, path: Path, extending: tuple[Path, ...]) -> None:
        data, lines = yaml_text.read_file(path)
        if not isinstance(data, dict):
            raise LaunchError(f"{path}: a spec is `key: value` pairs, with at least `steps`.")
        base = data.pop("extends", None)
        if base is not None:
            place = f"{path}:{lines.get(('extends',), 1)}: extends"
            base_path = path.parent / Path(str(base)).expanduser()
            if not base_path.is_file():
                raise LaunchError(f"{place}: there is no file {base_path}. Name one spec, relative to this one.")
            if base_path.resolve() in (*extending, path.resolve()):
                raise LaunchError(f"{place}: {base} leads back to this file. Break the circle.")
            if len(extending) >= _MOST_EXTENDED:
                raise LaunchError(f"{place}: specs may extend each other {_MOST_EXTENDED} deep. Merge some of them.")
            self._merge_file(base_path, (*extending, path.resolve()))
        for key, line in lines.items():
            self._origins[key] = self._origins[tuple(".".join(key).split("."))] = f"{path}:{line}"
        self._merge(data)

    def _merge(self, data: dict[str, Any]) -> None:
        data = _respell(data)
        _check_shapes(self._config, data, ())
        self._config = _omega().merged(self._config, data) if self._config else data

    def _override(self, override: str) -> None:
        name, equals, text = override.partition("=")
        key = tuple(re.sub(r"\[(\d+)\]", r".\1", name.strip()).split("."))
        if not equals or not all(key):
            raise LaunchError(f"{override!r} is not an override. Write key=value, as in vars.samples=32.")
        origin = f"{self.path}, override {override!r}"
        value = (
            yaml_text.read_text(text, origin)[0]
            if text.startswith(("[", "{", '"', "'"))
            else text and yaml_text.scalar(text)
        )
        if key[0] == "sweep" and len(key) > 1:
            key = ("sweep", ".".join(key[1:]))
        self._origins = {known: place for known, place in self._origins.items() if known[: len(key)] != key}
        for length in range(1, len(key) + 1):
            self._origins.setdefault(key[:length], origin)
        if key[0] == "sweep":
            self._merge({"sweep": {key[1]: value} if len(key) > 1 else value})
            return
        self._check_target(key, key)
        self.pin(".".join(key))
        self._config = _omega().overridden(self._config, key, value)

    def _check_target(self, key: Key, reported: Key) -> None:
        """The schema cannot catch a misspelt variable or step, since those names are the user's own."""
        if key[0] == "extends" or (key[0] in ("name", "sweep") and reported[0] == "sweep"):
            raise BadValue(reported, f"{key[0]} cannot be changed this way. Edit the file.")
        if key[0] == "steps" and len(key) > 2 and at(self._config, key[:2]) is None:
            raise BadValue(reported, f"there is no step {key[1]!r}. {suggest(key[1], names_in(self._config, 'steps'))}")
        if key[0] == "vars" and len(key) > 1:
            variables = names_in(self._config, "vars")
            used = re.search(rf"[{{:]\s*{re.escape('.'.join(key))}(?![\w-])", str(self._config))
            parent = at(self._config, key[:-1])
            name = ".".join(key[1:])
            if not used and name not in variables and not (key[1] in variables and not isinstance(parent, dict)):
                raise BadValue(reported, f"the spec has no variable {name!r}. {suggest(name, variables)}")
        elif len(key) == 1 and key[0] in names_in(self._config, "vars") and key[0] not in self._config:
            raise BadValue(reported, f"unknown key. Did you mean 'vars.{key[0]}'?")

    def _origin(self, key: Key) -> str:
        return next(
            (self._origins[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self._origins), str(self.path)
        )


def _respell(data: dict[str, Any]) -> dict[str, Any]:
    """Sweep and rewrite keys may be written dotted or nested. Gives each one spelling, so that they merge."""

    def nest_rewrites(scope: Any) -> Any:
        if not isinstance(scope, dict) or not isinstance(scope.get("rewrites"), dict):
            return scope
        nested: dict[str, Any] = {}
        for key, value in flatten(scope["rewrites"]).items():
            library, _, name = key.partition(".")
            nested[library] = {**(nested.get(library) or {}), name: value} if name else value
        return scope | {"rewrites": nested}

    data = nest_rewrites(data)
    if isinstance(data.get("steps"), dict):
        data["steps"] = {name: nest_rewrites(step) for name, step in data["steps"].items()}
    if isinstance(data.get("sweep"), dict):
        data["sweep"] = flatten(data["sweep"])
    return data


def _check_shapes(base: Any, new: Any, key: Key) -> None:
    if {type(base), type(new)} == {dict, list}:
        raise BadValue(key, "a list and `key: value` pairs cannot be merged. Use the form that the extended spec uses.")
    if isinstance(base, dict) and isinstance(new, dict):
        for name in base.keys() & new.keys():
            _check_shapes(base[name], new[name], (*key, name))
