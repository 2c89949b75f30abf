import json

import click

from ...control.inventory import describe_lanes
from ..options import json_option
from ..render.text import print_json, table


@click.command()
@click.argument("name", required=False)
@json_option
def lanes(name: str | None, as_json: bool) -> None:
    """List the installed lanes, or the settings of one.

    Example: launch lanes qad.train
    """
    described = describe_lanes(name)
    if as_json:
        print_json({"lanes": described})
    elif name is None:
        click.echo(table(("lane", "does"), ((lane["name"], lane["summary"]) for lane in described)))
    else:
        rows = (
            (each["name"], each["type"], "required" if each["required"] else json.dumps(each["default"]), each["help"])
            for each in described[0]["settings"]
        )
        click.echo(f"{described[0]['summary']}\n\n{table(('setting', 'type', 'default', 'meaning'), rows)}")
