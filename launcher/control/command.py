"""Planning for one command on this machine, with nothing recorded."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..base.errors import BadValue
from ..hardware.target import UnknownCard, catalog_target
from ..rules.custom import all_rules, with_site_rules
from ..rules.here import plan_command, plan_here, raise_refusals, software_for
from ..rules.plan import Plan
from ..spec.document import Document
from ..spec.graph import shared_options
from ..spec.schema import Options
from .requests import CommandRequest, blame_card


@contextmanager
def command_options(request: CommandRequest) -> Iterator[Options]:
    """The options that the request comes to. An error in the block is given the file and line of its setting."""
    document = Document(request.spec, request.overrides)
    with document.locating_errors():
        options = shared_options(document)
        rules = replace(options.rules, disable=(*options.rules.disable, *request.disable))
        try:
            yield replace(options, rules=rules, python=request.python or options.python)
        except UnknownCard as error:
            raise blame_card(error, request.gpu, ()) from None


def plan_exec(command: Sequence[str], request: CommandRequest) -> Plan:
    """Raises `Refusal` if a rule refuses the command."""
    with command_options(request) as options:
        for name in (name for name in ("requirements", "image", "cwd") if getattr(options, name) is not None):
            raise BadValue((name,), "`launch exec` runs a command as it is. Use `launch run`, or set this to null.")
        plan = plan_command(command, options, request.gpu, os.environ)
    raise_refusals(plan, "the command")
    return plan


def list_rules(request: CommandRequest) -> list[dict[str, object]]:
    """Every rule, or if the request names a card, those that apply to it, with what they would change."""
    with command_options(request) as options:
        options = with_site_rules(options)
        listed: dict[str, dict[str, object]] = {
            rule.id: {"id": rule.id, "when": rule.when, "does": rule.does, "source": rule.source}
            | {"disabled": rule.id in options.rules.disable}
            for rule in all_rules(options.rules).values()
        }
        if request.gpu is None:
            return list(listed.values())
        target = catalog_target(request.gpu)
        plan = plan_here(options, target, software_for((), options, target, os.environ), os.environ)
    reasons = *plan.rules, *plan.warnings, *plan.refusals
    return [listed[reason.id] | {"why": reason.why, "changes": reason.changes} for reason in reasons]
