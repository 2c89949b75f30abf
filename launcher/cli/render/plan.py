"""Showing a plan: each change, with its rule and reason."""

import shlex

from ...base.typed import unstructure
from ...rules.plan import Plan
from .text import printable


def plan_document(plan: Plan) -> dict[str, object]:
    return {
        "target": str(plan.target),
        "cpu_fallback": plan.target.cpu_fallback,
        "python": plan.python,
        "env": plan.env,
        "rewrites": plan.rewrites,
        "rules": unstructure(plan.rules),
        "warnings": [{"id": warning.id, "why": warning.why} for warning in plan.warnings],
    }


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
