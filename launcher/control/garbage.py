"""Deciding which runs may be removed, and removing them with the outputs that only they used."""

import time
from collections.abc import Collection

from ..backends import is_claimed
from ..base.errors import LaunchError
from ..base.units import Duration
from ..store.garbage import Collector, Garbage
from ..store.home import Home
from ..store.runs import Run, run_ids
from .handle import RunHandle
from .requests import Notify
from .strays import end_strays


def collect_garbage(
    names: Collection[str], older_than: Duration | None, notify: Notify, *, dry_run: bool = False
) -> list[Garbage]:
    """Removes the named runs and the ended ones that are older, and then each cached output that no run uses."""
    home = Home.find()
    named = {Run.find(home, name).id for name in names}
    before = time.time() - older_than.seconds if older_than else None
    if not home.runs.is_dir():
        return []
    with home.locked(exclusive=True):
        collector = Collector(home, dry_run=dry_run)
        kept, active = _kept_and_active(home, named, before, notify)
        unwanted = set(run_ids(home)) - kept
        while readers := {other: user for other, user in collector.readers(kept).items() if other in unwanted - kept}:
            for other, reader in readers.items():
                notify(f"note: run {other} stays, since run {reader} reads its files.")
            kept |= readers.keys()
        end_strays([] if dry_run else [Run(home, run_id) for run_id in unwanted - kept], notify)
        return list(collector.collect(kept, active, before))


def _kept_and_active(home: Home, named: set[str], before: float | None, notify: Notify) -> tuple[set[str], set[str]]:
    """The ids of the runs that stay, and of those among them that are still running."""
    kept, active = set(), set()
    for run in (Run(home, run_id) for run_id in run_ids(home)):
        try:
            is_old, is_active = run.record.created < (before or 0), RunHandle(run, notify).is_active
        except LaunchError as error:
            if run.id not in named:
                raise LaunchError(f"{error} Nothing is removed until that run is, with `launch gc {run.id}`.") from None
            if is_claimed(run):
                raise LaunchError(f"{error} Its launcher is still running, so it stays. Let it end first.") from None
            continue
        if is_active and run.id in named:
            raise LaunchError(f"run {run.id} is still running. Stop it with `launch cancel {run.id}` first.")
        if is_active:
            active.add(run.id)
        if is_active or not (is_old or run.id in named):
            kept.add(run.id)
    return kept, active
