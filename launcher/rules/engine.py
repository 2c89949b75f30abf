"""Planning: a pure function from a task's options, its target and its software to a `Plan`."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from ..base.errors import BadValue, LaunchError
from ..hardware.target import Target
from ..software.packages import Software
from ..spec.schema import Options
from . import xla_flags
from .custom import all_rules
from .plan import Checks, Plan, Reason
from .rule import Effect, Facts

XLA_FLAGS = "XLA_FLAGS"


def gather_facts(options: Options, target: Target, software: Software, inherited: Mapping[str, str]) -> Facts:
    with flag_errors(in_spec=False):
        flags = xla_flags.parse(inherited.get(XLA_FLAGS, ""))
    with flag_errors(in_spec=True):
        flags = xla_flags.merge(flags, xla_flags.parse(options.env.get(XLA_FLAGS, "")))
    return Facts(
        target=target,
        software=software,
        resources=options.resources,
        env={**inherited, **options.env},
        xla_flags=flags,
        rewrites=options.rewrites.given(),
    )


def make_plan(options: Options, target: Target, software: Software, inherited: Mapping[str, str]) -> Plan:
    """Applies every enabled rule. The user's own settings win over a rule's, and two rules must not disagree."""
    facts = gather_facts(options, target, software, inherited)
    rules = [rule for rule in all_rules(options.rules).values() if rule.id not in options.rules.disable]
    effects = {rule.id: effect for rule in rules if not rule.runs_last and (effect := rule.apply(facts))}
    allowed = {name: _without_user_settings(effect, facts, options) for name, effect in effects.items()}
    changes = {name: effect for name, effect in allowed.items() if not effect.refuses and _settings(effect)}
    _check_agreement(changes)
    env = {name: value for effect in changes.values() for name, value in effect.env.items()}
    rule_rewrites = {name: value for effect in changes.values() for name, value in effect.rewrites.items()}
    rewrites = {name: value for name, value in {**facts.rewrites, **rule_rewrites}.items() if value is not None}
    rule_flags = reduce(xla_flags.merge, (effect.xla_flags for effect in changes.values()), xla_flags.parse(""))
    checks = Checks(
        platforms=env.get("JAX_PLATFORMS") if target.on_gpu else None,
        xla_flags=xla_flags.render(rule_flags),
        versions={name: software.packages[name] for effect in changes.values() for name in effect.relies_on},
    )
    env |= options.env
    if (flags := xla_flags.merge(rule_flags, facts.xla_flags)) or XLA_FLAGS in facts.env:
        env[XLA_FLAGS] = xla_flags.render(flags)
    final = replace(facts, rewrites=rewrites)
    effects |= {rule.id: effect for rule in rules if rule.runs_last and (effect := rule.apply(final))}
    warnings = {name: effect for name, effect in effects.items() if not effect.refuses and not _settings(effect)}
    return Plan(
        target=target,
        env=env,
        rewrites=rewrites,
        rules=tuple(Reason(name, effect.why, _describe_changes(effect)) for name, effect in changes.items()),
        warnings=tuple(Reason(name, effect.why) for name, effect in warnings.items()),
        refusals=tuple(Reason(name, effect.why) for name, effect in effects.items() if effect.refuses),
        python=software.python.path if software.python else None,
        packages=software.own_packages if software.environment or software.is_in_image else {},
        checks=checks,
    )


def _without_user_settings(effect: Effect, facts: Facts, options: Options) -> Effect:
    """The effect, less every variable, flag and rewrite that the user has set."""
    own_env, own_rewrites = (options.env, {}) if effect.overrides_user else (facts.env, facts.rewrites)
    return replace(
        effect,
        env={name: value for name, value in effect.env.items() if name not in own_env},
        xla_flags=xla_flags.without(effect.xla_flags, facts.xla_flags),
        rewrites={name: value for name, value in effect.rewrites.items() if name not in own_rewrites},
    )


def _settings(effect: Effect) -> dict[str, object]:
    """Everything that the effect sets, by name."""
    return {**effect.env, **xla_flags.settings(effect.xla_flags), **effect.rewrites}


def _check_agreement(effects: Mapping[str, Effect]) -> None:
    first_set_by: dict[str, tuple[str, object]] = {}
    for rule_id, effect in effects.items():
        for name, value in _settings(effect).items():
            other_id, other_value = first_set_by.setdefault(name, (rule_id, value))
            if other_value != value:
                raise BadValue(
                    ("rules", "add", rule_id),
                    f"the rules {other_id!r} and {rule_id!r} conflict: one sets {name} to {other_value}, and the other "
                    f"to {value}. Put one of them in rules.disable, or set the value yourself.",
                )


def _describe_changes(effect: Effect) -> tuple[str, ...]:
    return (
        *(f"{name}={shlex.quote(value)}" for name, value in effect.env.items()),
        *(xla_flags.render({name: value}) for name, value in effect.xla_flags.items()),
        *(f"{name} = {'unset' if value is None else str(value).lower()}" for name, value in effect.rewrites.items()),
    )


@contextmanager
def flag_errors(*, in_spec: bool) -> Iterator[None]:
    """Reports a ValueError as a mistake in XLA_FLAGS, either the spec's or the inherited environment's."""
    try:
        yield
    except ValueError as error:
        if in_spec:
            raise BadValue(("env", XLA_FLAGS), str(error)) from None
        raise LaunchError(f"{XLA_FLAGS} in the environment: {error}") from None
