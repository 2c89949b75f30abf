"""Showing a plan: each change, with its rule and reason."""

import shlex

from ...rules.plan import Plan
from .text import printable


def plan_lines(plan: Plan, request: str | None = None) -> str:
    lines = [("target", str(plan.target)), ("python", plan.python)]
    by_rules = {change for rule in plan.rules for change in rule.changes}
    for rule in plan.rules:
        lines += [("rule", f"{rule.id}: {rule.why}"), *(("", f"  {change}") for change in rule.changes)]
    settings = [("env", f"{name}={shlex.quote(value)}") for name, value in plan.env.items()]
    settings += [("rewrite", f"{name} = {str(value).lower()}") for name, value in plan.rewrites.items()]
    lines += [(kind, text) for kind, text in settings if text not in by_rules]
    lines += [("" if index else "request", line) for index, line in enumerate((request or "").splitlines())]
    return "\n".join(f"  {kind:8} {printable(text)}" for kind, text in lines if text)
