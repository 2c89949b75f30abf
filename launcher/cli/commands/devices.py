import os

import click

from ...control.inventory import describe_devices
from ...hardware.probes.masks import MASKS
from ..options import json_option
from ..render.text import print_json, table

_COLUMNS = ("card", "name", "vendor", "arch", "memory_mib", "multiprocessors", "shared_memory", "driver")


@click.command()
@click.option("--catalog", is_flag=True, help="List the cards that --gpu can name instead.")
@json_option
def devices(catalog: bool, as_json: bool) -> None:
    """List the GPUs that a job could use here.

    Example: launch devices
    """
    documents = describe_devices(catalog=catalog)
    if as_json:
        print_json({"devices": documents})
    elif documents:
        click.echo(table(_COLUMNS, ([row[column] for column in _COLUMNS] for row in documents)))
    else:
        masks = [f" with {name}={os.environ[name]!r}" for name in MASKS.values() if name in os.environ]
        click.echo(f"No GPU is visible{','.join(masks)}.")
