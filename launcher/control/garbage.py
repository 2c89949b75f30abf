"""Deciding which runs may be removed, and removing them with the outputs that only they used."""

import re
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from ..backends import is_claimed
from ..backends.registry import backend_of
from ..base.errors import LaunchError
from ..base.units import Duration
from ..store.cache_use import RUN_ID, CacheUse
from ..store.garbage import Collector, Garbage
from ..store.history import find_run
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
    named = {find_run(home, name, takes_latest=False).id for name in names}
    before = time.time() - older_than.seconds if older_than else None
    if not home.runs.is_dir():
        return []
    with home.locked(exclusive=True):
        runs = {run_id: Run(home, run_id) for run_id in run_ids(home)}
        kept, active, unreadable = _sort_runs(runs.values(), named, before, notify)
        _keep_runs_that_are_read(runs, kept, notify)
        elsewhere = _collect_on_backends(runs, kept, active, notify, dry_run=dry_run)
        end_strays([] if dry_run else [run for run in runs.values() if run.id not in kept], notify)
        used = CacheUse(runs[run_id] for run_id in kept)
        for run_id, problem in sorted((used.doubts | unreadable).items()):
            notify(f"warning: {problem} That run and all that it may use stay, until `launch gc {run_id}`.")
        return [*Collector(home, kept, active, dry_run=dry_run).collect(used, before), *elsewhere]


def _collect_on_backends(
    runs: dict[str, Run], kept: set[str], active: set[str], notify: Notify, *, dry_run: bool
) -> list[Garbage]:
    """Adds to `kept` each run that its backend could not remove, since only its record here leads to those files."""
    by_site: dict[str, list[Run]] = defaultdict(list)
    for run in (run for run in runs.values() if run.id not in kept):
        # A run whose record or backend is gone is removed only from this machine.
        with suppress(LaunchError):
            if not backend_of(run).shares_files:
                by_site[repr((run.record.backend, run.record.site))].append(run)
    found: list[Garbage] = []
    for going in by_site.values():
        try:
            found += backend_of(going[0]).collect_garbage(going, runs.keys() - active, notify, dry_run=dry_run)
        except LaunchError as error:
            kept.update(run.id for run in going)
            for run in going:
                notify(f"warning: run {run.id} stays, since its files on {run.record.backend} do: {error}")
    return found


def _sort_runs(
    runs: Collection[Run], named: set[str], before: float | None, notify: Notify
) -> tuple[set[str], set[str], dict[str, str]]:
    """The ids of the runs that stay, of those that may still be running, and what is wrong with each unreadable one."""
    kept, active, unreadable = set(), set(), {}
    for run in runs:
        try:
            run.touched_tasks(strict=True)
            is_old, is_active = run.record.created < (before or 0), RunHandle(run, notify).is_active
        except LaunchError as error:
            if run.id in named and is_claimed(run):
                raise LaunchError(f"{error} Its launcher is still running, so it stays. Let it end first.") from None
            if run.id in named:
                continue
            is_old, is_active, unreadable[run.id] = False, True, str(error)
        if is_active and run.id in named:
            raise LaunchError(f"run {run.id} is still running. Stop it with `launch cancel {run.id}` first.")
        if is_active:
            active.add(run.id)
        if is_active or not (is_old or run.id in named):
            kept.add(run.id)
    return kept, active, unreadable


def _keep_runs_that_are_read(runs: dict[str, Run], kept: set[str], notify: Notify) -> None:
    """Adds to `kept` each run whose folder is named in the record of a run that stays."""
    readers = sorted(kept) if len(kept) < len(runs) else []
    while readers:
        reader = readers.pop()
        for other in dict.fromkeys(re.findall(RUN_ID, runs[reader].record_text())):
            if other in runs and other not in kept:
                notify(f"note: run {other} stays, since run {reader} reads its files.")
                kept.add(other)
                readers.append(other)
