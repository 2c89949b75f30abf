"""What OmegaConf does for a spec: merging, overrides and interpolation. Values go in and come out as plain data."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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

from ..base.errors import BadValue, Key, suggest
from ..base.typed import OUTPUT_PREFIX
from .written import Written, flatten, names_in

_SHELL_HINT = r"For a shell variable write $NAME or \${NAME}; for the launcher's environment, ${oc.env:NAME}."


def merged(base: Written, new: Written) -> Any:
    with _explaining(base):
        return OmegaConf.to_container(OmegaConf.unsafe_merge(OmegaConf.create(base), OmegaConf.create(new)))


def overridden(written: Written, key: Key, value: Any) -> Any:
    with _explaining(written):
        config = OmegaConf.create(written)
        _update(config, ".".join(key), value, merge=isinstance(value, dict))
        return OmegaConf.to_container(config)


def resolved(written: Written, point: Mapping[str, Any], section: str | None = None) -> Any:
    """The whole spec or one section of it, with the values of a sweep's `point`."""
    OmegaConf.register_resolver(
        "output", lambda step: f"{OUTPUT_PREFIX}{step}}}", replace=True, annotation_validation="off"
    )
    with _explaining(written):
        config = OmegaConf.create(written)
        for key, value in point.items():
            _update(config, key, value, merge=False)
        node = config if section is None else config.get(section)
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _update(config: Any, key: str, value: Any, *, merge: bool) -> None:
    try:
        OmegaConf.update(config, key, value, merge=merge)
    except GrammarParseError:
        raise
    except (OmegaConfBaseException, TypeError, ValueError, IndexError):
        raise BadValue(
            tuple(key.split(".")), "this does not fit the list that is there. Give an index in it, or a whole new list."
        ) from None


@contextmanager
def _explaining(written: Written) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise _explain(error, written) from None


def _explain(error: OmegaConfBaseException, written: Written) -> BadValue:
    key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
    message = str(error).splitlines()[0]
    if isinstance(error, MissingMandatoryValue | InterpolationToMissingValueError):
        name = next((name for name, value in flatten(written).items() if value == "???"), ".".join(key))
        return BadValue(tuple(name.split(".")), f"the value is still ???. Pass {name}=VALUE.")
    if isinstance(error, InterpolationKeyError) and (quoted := re.search(r"'([^']*)'", message)):
        variables = [f"vars.{variable}" for variable in names_in(written, "vars")]
        hint = _SHELL_HINT if quoted[1].isupper() else suggest(quoted[1], variables)
        if not quoted[1].isupper() and "." not in quoted[1]:
            hint += f" {_SHELL_HINT}"
        return BadValue(key, f"${{{quoted[1]}}} names nothing in the spec. {hint}")
    if isinstance(error, GrammarParseError | UnsupportedInterpolationType):
        return BadValue(
            key, f"cannot read the ${{...}} here ({message}). Write ${{vars.NAME}} or ${{output:STEP}}. {_SHELL_HINT}"
        )
    return BadValue(key, message)
