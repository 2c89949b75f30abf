"""A spec before validation: its files and overrides merged, and then resolved at each point of its sweep.

`omegaconf_adapter` is imported only where it is used. Importing OmegaConf takes a fifth of a short run, and a single
file with simple interpolations and no overrides does not need it.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from ..base import yaml_text
from ..base.errors import BadValue, Key, LaunchError, suggest
from ..base.typed import Plain, structure
from . import fast_interpolation
from .expansion_limits import MAX_EXPANDED, check_expansion, check_nesting, text_size
from .runtime_options import FOR_COMMANDS
from .sweep import RANDOM, ZIP, Axis, read_axes, read_swept, read_value
from .tree import RawSpec, flatten, merged, names_in, value_at, with_value

_MAX_EXTENDS_DEPTH = 32
# How much of an override an error message repeats.
_LONGEST_SHOWN = 200


class Document:
    """The merged spec, which remembers the file and line, or the override, that each key came from."""

    def __init__(
        self, path: Path | None, overrides: Sequence[str] = (), *, multirun: bool = False, spec: RawSpec | None = None
    ) -> None:
        """With `multirun`, an override such as `key=a,b` sweeps. `spec` stands in for a file."""
        self.path = path or Path("the command line")
        # What is allowed but probably a mistake, and belongs to no key.
        self.warnings: list[str] = []
        self._multirun = multirun
        self._origins: dict[Key, str] = {}
        self._spec: RawSpec = spec or {}
        self._pinned: set[str] = set()
        self._merged_size = 0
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
            raise LaunchError(self.locate(error)) from None

    def locate(self, error: BadValue) -> str:
        """The message of an error or a warning, after the file and line, or the override, that set its key."""
        key = error.key
        # A step inherits the options of the spec, so the value may have been written there.
        is_option = len(key) > 3 or (len(key) == 3 and key[2] in FOR_COMMANDS)
        if key[:1] == ("steps",) and key not in self._origins and is_option and key[2:] in self._origins:
            key, error = key[2:], BadValue(key[2:], error.problem)
        # If the value is just `${vars.NAME}`, the mistake is where that variable was set.
        raw = value_at(self._spec, key, None)
        if isinstance(raw, str) and (source := re.fullmatch(r"\$\{(vars\.[\w.-]+)\}", raw)):
            variable = tuple(source[1].split("."))
            if variable in self._origins and variable != key:
                return f"{self._origin(variable)}: {source[1]}, used as {error}"
        return f"{self._origin(key)}: {error}"

    def pin(self, key: str) -> None:
        """Takes `key` out of the sweep, because the command line has set it."""
        self._pinned.add(key)

    def points(self) -> Iterator[tuple[RawSpec, RawSpec]]:
        """Yields each point of the sweep, which is one value for each swept key, with the spec resolved there."""
        check_expansion(self._spec)
        axes = self._sweep_axes()
        self._spec.pop("sweep", None)
        if axes:
            self._check_point({column.key: max(column.values, key=text_size) for axis in axes for column in axis})
        # An escaped `${...}` in a swept value is resolved at its point, and may refer to anything.
        has_references = re.search(r"\$\{(?!output:)", repr(axes))
        keys = [column.key for axis in axes for column in axis]
        settings = [key for key in keys if re.fullmatch(r"steps\.[^.]+\.with", key)]
        rows_of_axes = (zip(*(column.values for column in axis), strict=True) for axis in axes)
        for rows in itertools.product(*rows_of_axes):
            point = dict(zip(keys, itertools.chain(*rows), strict=True))
            if has_references:
                self._check_point(point)
            yield point, cast(RawSpec, self._resolve(self._with_merged_settings(point, settings)))

    def _with_merged_settings(self, point: RawSpec, settings: Sequence[str]) -> RawSpec:
        """A swept `with` is merged into the step's own, and is set before any single setting that is swept too."""
        if not settings:
            return point
        others, whole = {key: value for key, value in point.items() if key not in settings}, {}
        for name in settings:
            if isinstance(own := value_at(self._spec, _split_key(name), None), str):
                own = value_at(self._resolve(others), _split_key(name), None)
            whole[name] = merged(own, point[name])
        return whole | others

    def _check_point(self, point: RawSpec) -> None:
        """Checks the limits on the spec with these swept values in it."""
        spec: Plain = self._spec
        for name, value in point.items():
            check_nesting(value, key := _split_key(name))
            spec = with_value(spec, key, value)
        check_expansion(structure(dict[str, Plain], spec))

    def _resolve(self, point: RawSpec, section: str | None = None) -> Plain:
        try:
            return fast_interpolation.resolve(self._spec, point, section)
        except fast_interpolation.NeedsOmegaConf:
            from . import omegaconf_adapter

            resolved: Plain = omegaconf_adapter.resolve(self._spec, point, section)
            if text_size(resolved) > yaml_text.MAX_EXPANDED_BYTES:
                raise BadValue((), f"the spec's ${{...}} expand to more than {MAX_EXPANDED}. Use fewer.") from None
            return resolved

    def _sweep_axes(self) -> list[Axis]:
        axes = read_axes(self._resolve({}, "sweep") or {}, self._pinned)
        for name, place, _ in itertools.chain(*axes):
            check_nesting(None, _split_key(name))
            self._check_settable(tuple(name.split(".")), place)
            self._origins[tuple(name.split("."))] = self._origins["sweep", name] = self._origin(place)
        return axes

    def _merge_file(self, path: Path, extending: tuple[Path, ...]) -> None:
        """Merges the spec that `path` extends, then `path` itself. `extending` holds the files that led here."""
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
            if len(extending) >= _MAX_EXTENDS_DEPTH:
                raise LaunchError(
                    f"{place}: specs may extend each other {_MAX_EXTENDS_DEPTH} deep. Merge some of them."
                )
            self._merge_file(base_path, (*extending, path.resolve()))
        for key, line in lines.items():
            self._origins[key] = self._origins[tuple(".".join(key).split("."))] = f"{path}:{line}"
            if key[:1] == ("sweep",) and len(key) > 2:
                self._origins["sweep", ".".join(key[1:])] = f"{path}:{line}"
        self._merge(data)

    def _merge(self, data: RawSpec) -> None:
        check_nesting(data)
        self._merged_size += text_size(data)
        if self._merged_size > yaml_text.MAX_EXPANDED_BYTES:
            raise BadValue((), f"this spec and those that it extends hold more than {MAX_EXPANDED}. Split it up.")
        data = _normalize_keys(data)
        _check_mergeable(self._spec, data, ())
        if self._spec:
            from . import omegaconf_adapter

            data = omegaconf_adapter.merge(self._spec, data)
        self._spec = data

    def _override(self, override: str) -> None:
        """Applies one `key=value` from the command line."""
        name, equals, text = override.partition("=")
        key = _split_key(name)
        if not equals or not all(key):
            raise LaunchError(f"{override!r} is not an override. Write key=value, as in vars.samples=32.")
        shown = override if len(override) <= _LONGEST_SHOWN else f"{override[:_LONGEST_SHOWN]}..."
        origin = f"{self.path}, override {shown!r}"
        try:
            swept = read_swept(text, origin) if self._multirun and key[0] != "sweep" else None
        except ValueError as error:
            raise LaunchError(f"{origin}: {error}") from None
        if swept:
            self._pinned.discard(".".join(key))
            key = ("sweep", *key)
        value = swept or read_value(text, origin)
        if key[0] == "sweep" and len(key) > 1:
            key = ("sweep", ".".join(key[1:]))
        self._origins = {known: place for known, place in self._origins.items() if known[: len(key)] != key}
        for length in range(1, min(len(key), yaml_text.MAX_DEPTH) + 1):
            self._origins.setdefault(key[:length], origin)
        if key[0] == "sweep":
            self._override_sweep({key[1]: value} if len(key) > 1 else value)
            return
        check_nesting(value, key)
        self._check_settable(key, key)
        self.pin(".".join(key))
        from . import omegaconf_adapter

        self._spec = omegaconf_adapter.override(self._spec, key, value)

    def _override_sweep(self, new: Plain) -> None:
        """A key that the override sweeps leaves its place in `zip` or `random`."""
        if isinstance(new, dict) and isinstance(sweep := self._spec.get("sweep"), dict):
            new = flatten(new)
            replaced = {f"{prefix}{name}" for name in new for prefix in (ZIP, RANDOM)}
            # A null for all of `zip` or `random` removes each of its keys.
            removed = tuple(f"{name}." for name, values in new.items() if values is None)
            kept = {name: old for name, old in sweep.items() if name not in replaced and not name.startswith(removed)}
            self._spec["sweep"] = kept
        self._merge({"sweep": new})

    def _check_settable(self, key: Key, reported: Key) -> None:
        """Refuses an override or a sweep of a `key` that is misspelt or cannot change. The error is at `reported`.

        The schema cannot catch a misspelt variable or step later, because the user chooses those names.
        """
        if key[0] == "extends" or (key[0] in ("name", "sweep") and reported[0] == "sweep"):
            raise BadValue(reported, f"{key[0]} cannot be changed this way. Edit the file.")
        if key[0] == "steps" and len(key) > 2 and value_at(self._spec, key[:2], None) is None:
            raise BadValue(reported, f"there is no step {key[1]!r}. {suggest(key[1], names_in(self._spec, 'steps'))}")
        if key[0] == "vars" and len(key) > 1:
            variables = names_in(self._spec, "vars")
            used = re.search(rf"[{{:]\s*{re.escape('.'.join(key))}(?![\w-])", str(self._spec))
            parent = value_at(self._spec, key[:-1], None)
            name = ".".join(key[1:])
            if not used and name not in variables and not (key[1] in variables and not isinstance(parent, dict)):
                raise BadValue(reported, f"the spec has no variable {name!r}. {suggest(name, variables)}")
        elif len(key) == 1 and key[0] in names_in(self._spec, "vars") and key[0] not in self._spec:
            raise BadValue(reported, f"unknown key. Did you mean 'vars.{key[0]}'?")

    def _origin(self, key: Key) -> str:
        """Where `key` was set, or else where its nearest parent was."""
        prefixes = (key[:end] for end in range(len(key), 0, -1))
        return next((self._origins[prefix] for prefix in prefixes if prefix in self._origins), str(self.path))


def _split_key(name: str) -> Key:
    """The parts of a key such as `steps.a.command[0]`."""
    return tuple(re.sub(r"\[(\d+)\]", r".\1", name.strip()).split("."))


def _normalize_keys(data: RawSpec) -> RawSpec:
    """Sweep and rewrite keys may be written dotted or nested. This gives each one spelling, so that they merge."""

    data = _nest_rewrites(data)
    if isinstance(steps := data.get("steps"), dict):
        data["steps"] = {name: _nest_rewrites(step) if isinstance(step, dict) else step for name, step in steps.items()}
    if isinstance(sweep := data.get("sweep"), dict):
        data["sweep"] = flatten(sweep)
    return data


def _nest_rewrites(scope: RawSpec) -> RawSpec:
    """The top of a spec, or a step, with its rewrites written as `{library: {name: value}}`."""
    if not isinstance(rewrites := scope.get("rewrites"), dict):
        return scope
    nested: RawSpec = {}
    for key, value in flatten(rewrites).items():
        library, _, name = key.partition(".")
        siblings = structure(dict[str, Plain], nested.get(library) or None, ("rewrites", library)) if name else {}
        nested[library] = siblings | {name: value} if name else value
    return scope | {"rewrites": nested}


def _check_mergeable(base: Plain, new: Plain, key: Key) -> None:
    if {type(base), type(new)} == {dict, list}:
        raise BadValue(key, "a list and `key: value` pairs cannot be merged. Use the form that the extended spec uses.")
    if isinstance(base, dict) and isinstance(new, dict):
        for name in base.keys() & new.keys():
            _check_mergeable(base[name], new[name], (*key, name))
