import click

from ...control.command import list_rules
from ...control.requests import CommandRequest
from ..options import command_request, json_option
from ..render.text import print_json, printable


@click.command()
@command_request
@json_option
def rules(request: CommandRequest, as_json: bool) -> None:
    """List the rules, or with --gpu those that apply to that card. The card need not be here.

    Example: launch rules --gpu t4
    """
    listed = list_rules(request)
    if as_json:
        print_json({"rules": listed})
        return
    for rule in listed:
        click.echo(printable(f"{rule['id']} (turned off)" if rule["disabled"] else str(rule["id"])))
        for part in ("when", "why", "does", "source"):
            if text := rule.get(part):
                click.echo(f"  {part:7} {printable(str(text).replace('`', ''))}")
