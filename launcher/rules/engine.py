"""Planning: from a task's options and its target to the changes that its child needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..errors import BadValue, LaunchError, suggest
from ..hardware.target import Target
from ..spec.schema import Options
from ..typed import unstructure
from . import xla_flags
from .builtin import RULES
from .rule import Facts

_XLA_FLAGS = "XLA_FLAGS"


@dataclass(frozen=True)
class Reason:
    id: str
    why: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    target: Target
    # To go on top of the inherited environment.
    env: dict[str, str] = field(default_factory=dict)
    rewrites: dict[str, str] = field(default_factory=dict)
    rules: tuple[Reason, ...] = ()
    refusals: tuple[Reason, ...] = ()


def make_plan(options: Options, target: Target, inherited: Mapping[str, str]) -> Plan:
    """A pure function. Where the user and a rule set the same thing, the user wins."""
    for name in options.rules.disable:
        if name not in RULES:
            raise BadValue(("rules", "disable"), f"there is no rule {name!r}. {suggest(name, RULES)}")
    with _blaming_environment():
        own_flags = xla_flags.parse(inherited.get(_XLA_FLAGS, ""))
    with _blaming_spec():
        own_flags = xla_flags.merge(own_flags, xla_flags.parse(options.env.get(_XLA_FLAGS, "")))
    facts = Facts(
        target=target,
        parallel=options.resources.parallel.value,
        env={**inherited, **options.env},
        xla_flags=own_flags,
        rewrites={
            f"{library}.{name}": value
            for library, values in unstructure(options.rewrites).items()
            for name, value in values.items()
            if value is not None
        },
    )
    effects = {
        name: effect for name, rule in RULES.items() if name not in options.rules.disable and (effect := rule(facts))
    }
    env: dict[str, str] = {}
    rewrites: dict[str, str] = {}
    flags: xla_flags.Flags = {}
    for effect in effects.values():
        env |= effect.env
        rewrites |= effect.rewrites
        flags = xla_flags.merge(flags, effect.xla_flags)
    env |= options.env
    if (flags := xla_flags.merge(flags, own_flags)) or _XLA_FLAGS in facts.env:
        env[_XLA_FLAGS] = xla_flags.render(flags)
    return Plan(
        target=target,
        env=env,
        rewrites={**rewrites, **facts.rewrites},
        rules=tuple(Reason(name, effect.why) for name, effect in effects.items() if not effect.refuses),
        refusals=tuple(Reason(name, effect.why) for name, effect in effects.items() if effect.refuses),
    )


def plan_here(options: Options, target: Target, inherited: Mapping[str, str]) -> Plan:
    """`make_plan`, after reading any file that XLA_FLAGS names."""

    def inlined(env: Mapping[str, str]) -> dict[str, str]:
        return {**env, _XLA_FLAGS: xla_flags.inline_file(env[_XLA_FLAGS])} if _XLA_FLAGS in env else dict(env)

    with _blaming_environment():
        inherited = inlined(inherited)
    with _blaming_spec():
        options = replace(options, env=inlined(options.env))
    return make_plan(options, target, inherited)


@contextmanager
def _blaming_environment() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LaunchError(f"{_XLA_FLAGS} in the environment: {error}") from None


@contextmanager
def _blaming_spec() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadValue(("env", _XLA_FLAGS), str(error)) from None
