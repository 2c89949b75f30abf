"""What OmegaConf does for a spec: merging, overrides and interpolation. Values go in and come out as plain data."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, errors
from omegaconf.grammar_visitor import GrammarVisitor

from ..base.errors import BadValue, Key, suggest
from ..base.typed import OUTPUT_PREFIX, OWN_OUTPUT, Plain
from ..base.yaml_text import MAX_EXPANDED_BYTES
from .expansion_limits import MAX_CHAIN_LENGTH, MAX_EXPANDED
from .gathers import BEST, OUTPUTS
from .schema import map_text
from .tree import RawSpec, flatten, names_in

_SHELL_HINT = (
    r"For a shell variable write $NAME or \${NAME}, inside [sh, -c, '...']; "
    "for the launcher's environment, ${oc.env:NAME}."
)
_TOO_DEEP = f"${{...}} are nested too deep, or lead through more than {MAX_CHAIN_LENGTH} values. Use fewer."
# `${output}`, after the backslashes that escape only each other.
_OWN_OUTPUT = re.compile(r"(?<!\\)((?:\\\\)*)\$\{\s*output\s*\}")
# What can lead to a value that `expansion_limits` cannot foresee: nested interpolations, and resolvers that parse.
_COMPUTED = re.compile(r"\$\{[^}$]*\$|\$\{\s*oc\.(?!env)")
# How many interpolations one point may take, beyond a whole chain for each that is written.
_SPARE_INTERPOLATIONS = 10_000
# A text is counted again at each reference that it passes through, so this is above the limit for the result.
_MAX_PASSED_BYTES = 8 * MAX_EXPANDED_BYTES


def merge(base: RawSpec, new: RawSpec) -> Any:
    """`base` with the values of `new` on top. Interpolations are left unresolved."""
    with _explaining(base):
        return OmegaConf.to_container(OmegaConf.unsafe_merge(_create(base), _create(new)))


def override(spec: RawSpec, key: Key, value: Plain) -> Any:
    """`spec` with `value` at `key`. A mapping is merged into what is there, and any other value replaces it."""
    with _explaining(spec):
        config = _create(spec)
        _update(config, ".".join(key), value, merge=isinstance(value, dict))
        return OmegaConf.to_container(config)


def resolve(spec: RawSpec, point: Mapping[str, Plain], section: str | None = None) -> Any:
    """Sets the values of a sweep's `point`, and resolves the interpolations of the whole spec or of one section."""
    OmegaConf.register_resolver(
        "output", lambda step: f"{OUTPUT_PREFIX}{step}}}", replace=True, annotation_validation="off"
    )
    for kind in (OUTPUTS, BEST):
        OmegaConf.register_resolver(kind, _gather_resolver(kind), replace=True, annotation_validation="off")
    with _explaining(spec), _budget(_SPARE_INTERPOLATIONS + MAX_CHAIN_LENGTH * repr(spec).count("${")):
        config = _create(map_text(spec, _with_own_output))
        for key, value in point.items():
            _update(config, key, map_text(value, _with_own_output), merge=False)
        node = config if section is None else config.get(section)
        if _COMPUTED.search(repr((spec, point))) and _resolved_size(node, {}) > MAX_EXPANDED_BYTES:
            raise BadValue((), f"the spec's ${{...}} expand to more than {MAX_EXPANDED}. Use fewer.")
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _gather_resolver(kind: str) -> Callable[..., str]:
    return lambda *arguments: f"{OUTPUT_PREFIX}{kind}:{','.join(map(str, arguments))}}}"


def _create(spec: RawSpec) -> DictConfig:
    # The flag lets `Quoted` text through.
    return OmegaConf.create(spec, flags={"allow_objects": True})


def _with_own_output(text: str) -> str:
    """Writes `${output}` as a call of the resolver, since OmegaConf would take it for a key."""
    return _OWN_OUTPUT.sub(rf"\1{OWN_OUTPUT}", text) if "${" in text else text


def _resolved_size(node: object, known: dict[int, tuple[object, int]]) -> int:
    """The size of a node once resolved. A list or mapping that many values refer to is measured only once."""
    if not isinstance(node, DictConfig | ListConfig):
        return len(str(node))
    if id(node) not in known:
        names: list[Any] = list(node) if isinstance(node, DictConfig) else list(range(len(node)))
        # The node is kept with its size, so that no other takes its id.
        known[id(node)] = node, sum(1 + _resolved_size(node[name], known) for name in names)
    return known[id(node)][1]


@contextmanager
def _budget(interpolations: int) -> Iterator[None]:
    """Stops OmegaConf when it has resolved too much. It has no limit of its own, and no hook other than its visitor."""
    visit, bytes_left = GrammarVisitor.visitInterpolation, _MAX_PASSED_BYTES

    def counting(visitor: GrammarVisitor, context: Any) -> object:
        nonlocal interpolations, bytes_left
        result = visit(visitor, context)
        interpolations -= 1
        bytes_left -= len(str(result))
        if interpolations < 0 or bytes_left < 0:
            problem = f"its ${{...}} expand to more than {MAX_EXPANDED}, or to too many other ${{...}}. Use fewer."
            raise errors.InterpolationResolutionError(problem)
        return result

    GrammarVisitor.visitInterpolation = counting  # type: ignore[assignment]
    try:
        yield
    finally:
        GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]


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
    except RecursionError:
        raise BadValue((), _TOO_DEEP) from None


def _explain(error: errors.OmegaConfBaseException, spec: RawSpec) -> BadValue:
    key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
    message = str(error).splitlines()[0]
    if "RecursionError" in message:
        return BadValue(key, _TOO_DEEP)
    if isinstance(error, errors.MissingMandatoryValue | errors.InterpolationToMissingValueError):
        name = next((name for name, value in flatten(spec).items() if value == "???"), ".".join(key))
        return BadValue(tuple(name.split(".")), f"the value is still ???. Pass {name}=VALUE.")
    if isinstance(error, errors.InterpolationKeyError) and (quoted := re.search(r"'([^']*)'", message)):
        variables = [f"vars.{variable}" for variable in names_in(spec, "vars")]
        hint = _SHELL_HINT if quoted[1].isupper() else suggest(quoted[1], variables)
        if quoted[1] == "LAUNCH_OUTPUT":
            hint = "For the task's own folder, write ${output}."
        elif quoted[1].startswith("LAUNCH_"):
            hint = f"A task's program can read that variable, and so can a script: [sh, -c, '... ${quoted[1]}']."
        elif not quoted[1].isupper() and "." not in quoted[1]:
            hint += f" {_SHELL_HINT}"
        return BadValue(key, f"${{{quoted[1]}}} names nothing in the spec. {hint}")
    if isinstance(error, errors.GrammarParseError | errors.UnsupportedInterpolationType):
        forms = "${vars.NAME}, ${output}, ${output:STEP}, ${outputs:STEP} or ${best:STEP,METRIC,min}"
        fix = f"Write {forms}. {_SHELL_HINT}"
        return BadValue(key, f"cannot read the ${{...}} here ({message}). {fix}")
    return BadValue(key, message)
