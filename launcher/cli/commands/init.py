import shlex
from pathlib import Path

import click

from ...control.inventory import write_starter_specs
from ..render.text import printable


@click.command()
@click.argument("folder", default="configs", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write the starter specs into a folder, `configs` by default. A file that is there stays as it is.

    Example: launch init
    """
    for path, is_written in write_starter_specs(folder).items():
        click.echo(printable(f"{path}: {'written' if is_written else 'kept, as it was there'}"))
    click.echo(printable(f"Next: launch run {shlex.quote(str(folder / 'qad.yaml'))} --gpu t4"))
