import json
from dataclasses import MISSING
from typing import Any

import click

from ...base.typed import type_name, typed_fields, unstructure
from ...plugins import LANES, installed, load_lane
from ..options import json_option
from ..render.text import print_json, table


@click.command()
@click.argument("name", required=False)
@json_option
def lanes(name: str | None, as_json: bool) -> None:
    """List the installed lanes, or the settings of one.

    Example: launch lanes qad.train
    """
    described = [describe_lane(each) for each in ([name] if name else sorted(installed(LANES)))]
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


def describe_lane(name: str) -> dict[str, Any]:
    lane: Any = load_lane(name)
    settings = []
    for field, kind in typed_fields(lane.settings).values():
        default = field.default if field.default_factory is MISSING else field.default_factory()
        settings.append(
            {
                "name": field.name,
                "type": type_name(kind),
                "required": default is MISSING,
                "default": None if default is MISSING else unstructure(default),
                "help": field.metadata.get("help", ""),
            }
        )
    return {"name": name, "summary": lane.summary, "shardable": lane.merge is not None, "settings": settings}
