import os

import click

from ...base.typed import unstructure
from ...hardware.catalog import cards
from ...hardware.probes import probe
from ...hardware.probes.masks import MASKS
from ...hardware.target import card_id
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
    found = [(card.id, card.device) for card in cards()] if catalog else [(card_id(d), d) for d in probe(os.environ)]
    documents = [{"card": name, **unstructure(device), "families": device.families} for name, device in found]
    if as_json:
        print_json({"devices": [{key: row[key] for key in row if key != "selector"} for row in documents]})
    elif documents:
        click.echo(table(_COLUMNS, ([row[column] for column in _COLUMNS] for row in documents)))
    else:
        masks = [f" with {name}={os.environ[name]!r}" for name in MASKS.values() if name in os.environ]
        click.echo(f"No GPU is visible{','.join(masks)}.")
