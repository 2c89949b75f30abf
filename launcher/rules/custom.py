"""Rules that users write in YAML, in a spec or in the site file."""

import re
from dataclasses import replace
from functools import cache

from ..base import site
from ..base.errors import BadValue, Key, suggest
from ..base.typed import structure, unstructure
from ..hardware.catalog import same_card
from ..hardware.device import Device
from ..software.packages import normalized
from ..spec.rule_choices import Condition, CustomRule, RuleChoices
from ..spec.schema import Options
from . import xla_flags
from .registry import RULES
from .rule import Effect, Facts, Rule


def all_rules(choices: RuleChoices) -> dict[str, Rule]:
    """The built-in rules and the added ones, whether or not they are turned off."""
    rules = RULES | {name: _build_rule(name, custom) for name, custom in choices.add.items()}
    for name in choices.disable:
        if name not in rules:
            raise BadValue(("rules", "disable"), f"there is no rule {name!r}. {suggest(name, rules)}")
    return rules


def with_site_rules(options: Options) -> Options:
    """Adds the site file's rules to the spec's. If both have a rule with the same id, the spec's is used."""
    of_site, own = _site_rules(), options.rules
    return replace(options, rules=RuleChoices(disable=(*of_site.disable, *own.disable), add=of_site.add | own.add))


@cache
def _site_rules() -> RuleChoices:
    with site.section("rules") as given:
        choices = structure(RuleChoices, given, ("rules",))
        all_rules(choices)
        return choices


def _build_rule(name: str, custom: CustomRule) -> Rule:
    """Validates a rule from YAML, and turns it into the same `Rule` that the built-in ones are."""
    key: Key = ("rules", "add", name)
    if name in RULES:
        raise BadValue(key, "a built-in rule has this id. Rename yours, and put that one in rules.disable.")
    for variable in custom.env:
        if variable == "XLA_FLAGS" or not re.fullmatch(r"[^=\0]+", variable):
            raise BadValue((*key, "env", variable), "a rule cannot set this. XLA's flags go in `xla_flags`.")
    try:
        flags = xla_flags.parse(custom.xla_flags)
    except ValueError as error:
        raise BadValue((*key, "xla_flags"), str(error)) from None
    effect = Effect(custom.why, custom.env, flags, custom.rewrites.given(), refuses=custom.refuse)
    changes = [f"{left}={right}" for left, right in (*effect.env.items(), *effect.rewrites.items())]
    conditions = [f"{part} {value}" for part, value in unstructure(custom.when).items() if value not in (None, [], {})]
    return Rule(
        id=name,
        when=", ".join(conditions) or "always",
        does="refuses" if custom.refuse else " ".join([*changes, custom.xla_flags]).strip() or "warns",
        source=custom.source,
        apply=lambda facts: effect if _condition_holds(custom.when, facts) else None,
    )


def _condition_holds(when: Condition, facts: Facts) -> bool:
    mentions_cards = replace(when, devices=None, arm_host=None, packages={}, env={}) != Condition()
    return (
        (not mentions_cards or any(_card_meets(when, card) for card in facts.target.cards))
        and (when.devices is None or facts.target.device_count in when.devices)
        and when.arm_host in (None, facts.software.arm_host)
        and all(facts.software.packages.get(normalized(name)) in allowed for name, allowed in when.packages.items())
        and all(facts.env.get(name) == value for name, value in when.env.items())
    )


def _card_meets(when: Condition, card: Device) -> bool:
    names, archs = ((value,) if isinstance(value, str) else value for value in (when.card, when.arch))
    ranges = (
        (when.capability, card.capability and card.arch),
        (when.memory_mib, card.memory_mib),
        (when.multiprocessors, card.multiprocessors),
        (when.shared_memory, card.shared_memory),
        (when.driver, card.driver),
    )
    return (
        (not names or any(same_card(name, card.name) for name in names))
        and (not archs or card.arch in archs)
        and when.vendor in (None, card.vendor)
        and when.family in (None, *card.families)
        and all(allowed is None or value in allowed for allowed, value in ranges)
    )
