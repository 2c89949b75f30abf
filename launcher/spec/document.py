"""A spec before validation: its files and overrides merged by OmegaConf, and resolved at each point of its sweep."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import (
    GrammarParseError,
    InterpolationKeyError,
    InterpolationToMissingValueError,
    MissingMandatoryValue,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from .. import yaml_text
from ..errors import BadValue, Key, LaunchError, suggest
from ..typed import OUTPUT_PREFIX

MOST_TASKS = 100_000

_SHELL_HINT = r"For a shell variable write $NAME or \${NAME}; for the launcher's environment, ${oc.env:NAME}."


class Document:
    def __init__(self, path: Path | None, overrides: Sequence[str] = ()) -> None:
        OmegaConf.register_resolver(
            "output", lambda step: f"{OUTPUT_PREFIX}{step}}}", replace=True, annotation_validation="off"
        )
        self.path = path or Path("the command line")
        self._origins: dict[Key, str] = {}
        self._config: Any = OmegaConf.create()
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
            try:
                yield
            except OmegaConfBaseException as error:
                raise self._explain(error) from None
        except BadValue as error:
            key = error.key
            # A step inherits the options of the spec, so the value may have been written there.
            if key[:1] == ("steps",) and key not in self._origins and len(key) > 3 and key[2:] in self._origins:
                key, error = key[2:], BadValue(key[2:], error.problem)
            written = self._written(key)
            if isinstance(written, str) and (source := re.fullmatch(r"\$\{(vars\.[\w.-]+)\}", written)):
                variable = tuple(source[1].split("."))
                if variable in self._origins:
                    raise LaunchError(f"{self._origin(variable)}: {source[1]}, used as {error}") from None
            raise LaunchError(f"{self._origin(key)}: {error}") from None

    def pin(self, key: str) -> None:
        """Takes `key` out of the sweep, because the command line has set it."""
        self._pinned.add(key)

    def points(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each combination of sweep values, with the whole spec resolved at it."""
        axes = self._sweep()
        self._config.pop("sweep", None)
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            for key, value in point.items():
                OmegaConf.update(self._config, key, value, merge=False)
            yield point, self._resolve(self._config)

    def _resolve(self, node: Any) -> Any:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node

    def _sweep(self) -> dict[str, list[Any]]:
        given = self._resolve(self._config.get("sweep")) or {}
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
            self._merge_file(base_path, (*extending, path.resolve()))
        for key, line in lines.items():
            self._origins[key] = self._origins[tuple(".".join(key).split("."))] = f"{path}:{line}"
        self._merge(data)

    def _merge(self, data: dict[str, Any]) -> None:
        data = _respell(data)
        _check_shapes(OmegaConf.to_container(self._config), data, ())
        self._config = OmegaConf.unsafe_merge(self._config, OmegaConf.create(data))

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
        try:
            OmegaConf.update(self._config, ".".join(key), value, merge=isinstance(value, dict))
        except GrammarParseError:
            raise
        except (OmegaConfBaseException, TypeError, ValueError, IndexError):
            raise BadValue(
                key, "this does not fit the list that is there. Give an index in it, or a whole new list."
            ) from None

    def _check_target(self, key: Key, reported: Key) -> None:
        """The schema cannot catch a misspelt variable or step, since those names are the user's own."""
        if key[0] == "extends" or (key[0] in ("name", "sweep") and reported[0] == "sweep"):
            raise BadValue(reported, f"{key[0]} cannot be changed this way. Edit the file.")
        if key[0] == "steps" and len(key) > 2 and self._written(key[:2]) is None:
            raise BadValue(reported, f"there is no step {key[1]!r}. {suggest(key[1], self._names('steps'))}")
        if key[0] == "vars" and len(key) > 1:
            variables = self._names("vars")
            used = re.search(rf"[{{:]\s*{re.escape('.'.join(key))}(?![\w-])", str(OmegaConf.to_container(self._config)))
            parent = self._written(key[:-1])
            name = ".".join(key[1:])
            if not used and name not in variables and not (key[1] in variables and not isinstance(parent, dict)):
                raise BadValue(reported, f"the spec has no variable {name!r}. {suggest(name, variables)}")
        elif len(key) == 1 and key[0] in self._names("vars") and key[0] not in self._config:
            raise BadValue(reported, f"unknown key. Did you mean 'vars.{key[0]}'?")

    def _names(self, section: str) -> list[str]:
        written = self._written((section,))
        if not isinstance(written, dict):
            return []
        return [*written, *_flatten(written)] if section == "vars" else list(written)

    def _written(self, key: Key) -> Any:
        """The value at `key` as it was typed, with no interpolation resolved."""
        value: Any = OmegaConf.to_container(self._config)
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def _origin(self, key: Key) -> str:
        return next(
            (self._origins[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self._origins), str(self.path)
        )

    def _explain(self, error: OmegaConfBaseException) -> BadValue:
        key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
        message = str(error).splitlines()[0]
        if isinstance(error, MissingMandatoryValue | InterpolationToMissingValueError):
            unset = (name for name, value in _flatten(self._written(())).items() if value == "???")
            name = next(unset, ".".join(key))
            return BadValue(tuple(name.split(".")), f"the value is still ???. Pass {name}=VALUE.")
        if isinstance(error, InterpolationKeyError) and (quoted := re.search(r"'([^']*)'", message)):
            variables = [f"vars.{variable}" for variable in self._names("vars")]
            hint = _SHELL_HINT if quoted[1].isupper() else suggest(quoted[1], variables)
            return BadValue(key, f"${{{quoted[1]}}} names nothing in the spec. {hint}")
        if isinstance(error, GrammarParseError | UnsupportedInterpolationType):
            return BadValue(
                key,
                f"cannot read the ${{...}} here ({message}). Write ${{vars.NAME}} or ${{output:STEP}}. {_SHELL_HINT}",
            )
        return BadValue(key, message)


def _flatten(mapping: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        flat |= (
            {f"{key}.{inner}": item for inner, item in _flatten(value).items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat


def _respell(data: dict[str, Any]) -> dict[str, Any]:
    """Sweep and rewrite keys may be written dotted or nested. Gives each one spelling, so that they merge."""

    def nest_rewrites(scope: Any) -> Any:
        if not isinstance(scope, dict) or not isinstance(scope.get("rewrites"), dict):
            return scope
        nested: dict[str, Any] = {}
        for key, value in _flatten(scope["rewrites"]).items():
            library, _, name = key.partition(".")
            nested[library] = {**(nested.get(library) or {}), name: value} if name else value
        return scope | {"rewrites": nested}

    data = nest_rewrites(data)
    if isinstance(data.get("steps"), dict):
        data["steps"] = {name: nest_rewrites(step) for name, step in data["steps"].items()}
    if isinstance(data.get("sweep"), dict):
        data["sweep"] = _flatten(data["sweep"])
    return data


def _check_shapes(base: Any, new: Any, key: Key) -> None:
    if {type(base), type(new)} == {dict, list}:
        raise BadValue(key, "a list and `key: value` pairs cannot be merged. Use the form that the extended spec uses.")
    if isinstance(base, dict) and isinstance(new, dict):
        for name in base.keys() & new.keys():
            _check_shapes(base[name], new[name], (*key, name))
