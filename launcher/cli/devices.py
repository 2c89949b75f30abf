import os

import click

from ..hardware.catalog import cards, find_cards
from ..hardware.nvidia import MASK_VARIABLE, probe
from .options import json_option
from .text import print_json, table

_COLUMNS = ("card", "name", "vendor", "arch", "memory_mib")


@click.command()
@click.option("--catalog", is_flag=True, help="List the cards that --gpu can name instead.")
@json_option
def devices(catalog: bool, as_json: bool) -> None:
    """List the GPUs that a job could use here.

    Example: launch devices
    """
    found = [card.device for card in cards()] if catalog else probe(os.environ)
    rows = [
        (
            next((card.id for card in find_cards(device.name)), None),
            device.name,
            device.vendor,
            device.arch,
            device.memory_mib,
        )
        for device in found
    ]
    if as_json:
        print_json({"devices": [dict(zip(_COLUMNS, row, strict=True)) for row in rows]})
    elif rows:
        click.echo(table(_COLUMNS, rows))
    else:
        mask = f" with {MASK_VARIABLE}={os.environ[MASK_VARIABLE]!r}" if MASK_VARIABLE in os.environ else ""
        click.echo(f"No NVIDIA GPU is visible{mask}.")
