import time

import click

from ...backends.claims import is_claimed
from ...base.errors import LaunchError
from ...base.units import Duration
from ...control.handle import RunView
from ...store.garbage import Collector
from ...store.home import Home
from ...store.runs import Run, run_ids
from ..options import complete_runs, json_option
from ..render.text import print_json, printable, say


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1, shell_complete=complete_runs)
@click.option("--older-than", metavar="TIME", help="Also remove the ended runs that are older, as in 7d.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def gc(names: tuple[str, ...], older_than: str | None, dry_run: bool, as_json: bool) -> None:
    """Remove the named runs, and then every cached output that no remaining run uses.

    Example: launch gc --older-than 7d --dry-run
    """
    home, removed = Home.find(), []
    try:
        before = None if older_than is None else time.time() - Duration.parse(older_than).seconds
    except ValueError as error:
        raise LaunchError(f"--older-than: {error}") from None
    named = {Run.find(home, name).id for name in names}
    if home.runs.is_dir():
        with home.locked(exclusive=True):
            collector = Collector(home, dry_run=dry_run)
            removed = list(collector.collect(*_kept_and_active(home, collector, named, before), before))
    total = sum(each.bytes for each in removed)
    if as_json:
        print_json({"removed": [{"path": str(each.path), "bytes": each.bytes} for each in removed], "bytes": total})
        return
    for each in removed:
        if each.path.parent in (home.runs, home.cache):
            click.echo(printable(f"{each.path.relative_to(home.path)}  {each.bytes / 2**20:.1f} MiB"))
    click.echo(f"{'Would free' if dry_run else 'Freed'} {total / 2**20:.1f} MiB.")
    if not removed and not names and before is None:
        say("Every output belongs to a run. Name runs to remove, or pass --older-than.")


def _kept_and_active(
    home: Home, collector: Collector, named: set[str], before: float | None
) -> tuple[set[str], set[str]]:
    every, kept, active = run_ids(home), set(), set()
    for run in (Run(home, run_id) for run_id in every):
        try:
            is_old, is_active = run.record.created < (before or 0), RunView(run).active
        except LaunchError as error:
            if run.id not in named:
                raise LaunchError(f"{error} Nothing is removed until that run is, with `launch gc {run.id}`.") from None
            if is_claimed(run):
                raise LaunchError(f"{error} Its launcher is still running, so it stays. Let it end first.") from None
            continue
        if is_active and run.id in named:
            raise LaunchError(f"run {run.id} is still running. Stop it with `launch cancel {run.id}` first.")
        active |= {run.id} if is_active else set()
        kept |= {run.id} if is_active or not (is_old or run.id in named) else set()
    going = set(every) - kept
    while used := {other: user for other, user in collector.users_of_runs(kept).items() if other in going - kept}:
        for other, user in used.items():
            say(f"note: run {other} stays, since run {user} reads its files.")
        kept |= used.keys()
    return kept, active
