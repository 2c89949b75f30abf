"""The rules. A new workaround is one `@rule` function in one of these modules, and a row in its test."""

from ..rule import Rule
from . import lalamo, machine, torch, triton, wheels, xla

RULES: dict[str, Rule] = {
    rule.id: rule
    for module in (lalamo, xla, machine, wheels, torch, triton)
    for rule in vars(module).values()
    if isinstance(rule, Rule)
}
