"""What OmegaConf does for a spec: merging, overrides and interpolation. Values go in and come out as plain data."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf, errors

from ..base.errors import BadValue, Key, suggest
from ..base.typed import OUTPUT_PREFIX, Plain
from .tree import RawSpec, flatten, names_in

_SHELL_HINT = r"For a shell variable write $NAME or \${NAME}; for the launcher's environment, ${oc.env:NAME}."


def merge(base: RawSpec, new: RawSpec) -> Any:
    """`base` with the values of `new` on top. Interpolations are left unresolved."""
    with _explaining(base):
        return OmegaConf.to_container(OmegaConf.unsafe_merge(OmegaConf.create(base), OmegaConf.create(new)))


def override(spec: RawSpec, key: Key, value: Plain) -> Any:
    """`spec` with `value` at `key`. A mapping is merged into what is there, and any other value replaces it."""
    with _explaining(spec):
        config = OmegaConf.create(spec)
        _update(config, ".".join(key), value, merge=isinstance(value, dict))
        return OmegaConf.to_container(config)


def resolve(spec: RawSpec, point: Mapping[str, Plain], section: str | None = None) -> Any:
    """Sets the values of a sweep's `point`, and resolves the interpolations of the whole spec or of one section."""
    OmegaConf.register_resolver(
        "output", lambda step: f"{OUTPUT_PREFIX}{step}}}", replace=True, annotation_validation="off"
    )
    with _explaining(spec):
        config = OmegaConf.create(spec)
        for key, value in point.items():
            _update(config, key, value, merge=False)
        node = config if section is None else config.get(section)
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _update(config: DictConfig, key: str, value: Plain, *, merge: bool) -> None:
    try:
        OmegaConf.update(config, key, value, merge=merge)
    except errors.GrammarParseError:
        raise
    except (errors.OmegaConfBaseException, TypeError, ValueError, IndexError):
        problem = "this does not fit the list that is there. Give an index in it, or a whole new list."
        raise BadValue(tuple(key.split(".")), problem) from None


@contextmanager
def _explaining(spec: RawSpec) -> Iterator[None]:
    """Turns an OmegaConf error in the block into a `BadValue` that says how to fix the spec."""
    try:
        yield
    except errors.OmegaConfBaseException as error:
        raise _explain(error, spec) from None


def _explain(error: errors.OmegaConfBaseException, spec: RawSpec) -> BadValue:
    key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
    message = str(error).splitlines()[0]
    if isinstance(error, errors.MissingMandatoryValue | errors.InterpolationToMissingValueError):
        name = next((name for name, value in flatten(spec).items() if value == "???"), ".".join(key))
        return BadValue(tuple(name.split(".")), f"the value is still ???. Pass {name}=VALUE.")
    if isinstance(error, errors.InterpolationKeyError) and (quoted := re.search(r"'([^']*)'", message)):
        variables = [f"vars.{variable}" for variable in names_in(spec, "vars")]
        hint = _SHELL_HINT if quoted[1].isupper() else suggest(quoted[1], variables)
        if not quoted[1].isupper() and "." not in quoted[1]:
            hint += f" {_SHELL_HINT}"
        return BadValue(key, f"${{{quoted[1]}}} names nothing in the spec. {hint}")
    if isinstance(error, errors.GrammarParseError | errors.UnsupportedInterpolationType):
        fix = f"Write ${{vars.NAME}} or ${{output:STEP}}. {_SHELL_HINT}"
        return BadValue(key, f"cannot read the ${{...}} here ({message}). {fix}")
    return BadValue(key, message)
