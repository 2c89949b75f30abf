"""Every built-in rule, by its id."""

from .builtin import lalamo, machine, torch, triton, wheels, xla
from .rule import Rule

RULES: dict[str, Rule] = {
    rule.id: rule
    for module in (lalamo, xla, machine, wheels, torch, triton)
    for rule in vars(module).values()
    if isinstance(rule, Rule)
}
