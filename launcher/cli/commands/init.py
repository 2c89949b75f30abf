import shlex
from importlib.resources import files
from pathlib import Path

import click

from ..render.text import printable


@click.command()
@click.argument("folder", default="configs", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write the starter specs into a folder, `configs` by default. A file that is there stays as it is.

    Example: launch init
    """
    folder.mkdir(parents=True, exist_ok=True)
    for starter in sorted(files("launcher_configs").iterdir(), key=lambda each: each.name):
        if starter.name.endswith(".yaml"):
            try:
                with (folder / starter.name).open("xb") as file:
                    file.write(starter.read_bytes())
                outcome = "written"
            except FileExistsError:
                outcome = "kept, as it was there"
            click.echo(printable(f"{folder / starter.name}: {outcome}"))
    click.echo(printable(f"Next: launch run {shlex.quote(str(folder / 'qad.yaml'))} --gpu t4"))
