import os
from typing import Any

import click

from ...hardware.target import catalog_target
from ...rules.custom import all_rules, with_site_rules
from ...rules.here import plan_here, software_for
from ..options import command_options, json_option, read_options
from ..render.text import print_json, printable


@click.command()
@command_options
@json_option
def rules(as_json: bool, **choices: Any) -> None:
    """List the rules, or with --gpu those that apply to that card. The card need not be here.

    Example: launch rules --gpu t4
    """
    with read_options(**choices) as (options, gpu):
        options = with_site_rules(options)
        listed: dict[str, dict[str, Any]] = {
            rule.id: {"id": rule.id, "when": rule.when, "does": rule.does, "source": rule.source}
            | {"disabled": rule.id in options.rules.disable}
            for rule in all_rules(options.rules).values()
        }
        if gpu is not None:
            target = catalog_target(gpu)
            plan = plan_here(options, target, software_for((), options, target, os.environ), os.environ)
            listed = {
                reason.id: listed[reason.id] | {"why": reason.why, "changes": reason.changes}
                for reason in (*plan.rules, *plan.warnings, *plan.refusals)
            }
    if as_json:
        print_json({"rules": list(listed.values())})
        return
    for entry in listed.values():
        click.echo(printable(entry["id"]) + " (turned off)" * entry["disabled"])
        for part in ("when", "why", "does", "source"):
            if text := entry.get(part):
                click.echo(f"  {part:7} {printable(text.replace('`', ''))}")
