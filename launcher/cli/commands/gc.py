import re

import click

from ...base.errors import LaunchError
from ...base.units import Duration
from ...control.garbage import collect_garbage
from ...store.home import Home
from ..options import complete_runs, json_option
from ..render.text import notify, print_json, printable


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1, shell_complete=complete_runs)
@click.option("--older-than", metavar="TIME", help="Also remove the ended runs that are older, as in 7d.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def gc(names: tuple[str, ...], older_than: str | None, dry_run: bool, as_json: bool) -> None:
    """Remove the named runs, and then every cached output that no remaining run uses.

    Example: launch gc --older-than 7d --dry-run
    """
    try:
        age = None if older_than is None else Duration.parse(older_than)
    except ValueError as error:
        raise LaunchError(f"--older-than: {error}") from None
    if age and not re.search("[a-z]", str(older_than), re.I):
        notify(f"note: --older-than {older_than} has no unit, and means {_in_words(age)}. For days, write as in 30d.")
    home, removed = Home.find(), collect_garbage(names, age, notify, dry_run=dry_run)
    total = sum(each.bytes for each in removed)
    if as_json:
        print_json({"removed": [{"path": str(each.path), "bytes": each.bytes} for each in removed], "bytes": total})
        return
    for each in removed:
        if each.path.parent in (home.runs, home.cache, home.environments, home.images):
            click.echo(printable(f"{each.path.relative_to(home.path)}  {each.bytes / 2**20:.1f} MiB"))
    click.echo(f"{'Would free' if dry_run else 'Freed'} {total / 2**20:.1f} MiB.")
    if not removed and not names and age is None:
        notify("Every output belongs to a run. Name runs to remove, or pass --older-than.")


def _in_words(age: Duration) -> str:
    """A bare number is minutes, as in Slurm, so that is the unit to name."""
    minutes = age.seconds / 60
    return f"{minutes:.12g} minute{'s' * (minutes != 1)}"
