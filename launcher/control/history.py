"""Listing the runs of a project, and choosing some of them."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from fnmatch import fnmatchcase

from ..base.errors import LaunchError, suggest
from ..base.frozen import frozen_kw_only
from ..base.units import Duration
from ..store.history import (
    Listing,
    listing_stamp,
    read_listing,
    remember_listing,
    remembered_listing,
)
from ..store.home import Home
from ..store.records import State
from ..store.runs import Run, run_ids
from .handle import RunHandle
from .requests import Notify

RUN_STATES = (State.RUNNING, State.SUCCEEDED, State.FAILED, State.CANCELLED, State.UNKNOWN)

# Reading the status of a run with one task takes little more time than reading what was saved of it.
_FEWEST_TASKS_REMEMBERED = 2


@frozen_kw_only
class RunFilter:
    """A run has to pass every part that is given."""

    # A name, or a pattern such as `tune-*`.
    name: str | None = None
    # An age such as `7d`, or a local date with an optional time.
    since: str | None = None
    # Any one of these will do.
    states: Sequence[str] = ()
    tags: Sequence[str] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())


def list_runs(wanted: RunFilter, notify: Notify) -> Iterator[Listing]:
    """Newest first. A run that cannot be read gives a warning."""
    for state in wanted.states:
        if state not in RUN_STATES:
            raise LaunchError(f"--state: a run cannot be {state!r}. {suggest(state, RUN_STATES)}")
    home, earliest = Home.find(), _moment(wanted.since) if wanted.since else 0
    for run in (Run(home, run_id) for run_id in reversed(run_ids(home))):
        try:
            stamp, remembered = listing_stamp(run), remembered_listing(run)
            listing = remembered or read_listing(run)
            is_named = wanted.name in (None, listing.name) or fnmatchcase(listing.name, str(wanted.name))
            if not (is_named and listing.created >= earliest and set(wanted.tags).issubset(listing.tags)):
                continue
            listing = remembered or _with_true_state(run, listing, stamp, notify)
        except LaunchError as error:
            notify(f"warning: run {run.id} is not listed: {error}")
            continue
        if not wanted.states or listing.state in wanted.states:
            yield listing


def _with_true_state(run: Run, listing: Listing, stamp: int, notify: Notify) -> Listing:
    if listing.state == State.RUNNING:
        handle = RunHandle(run, notify)
        listing = listing._replace(state=handle.state)
        if handle.has_surely_ended:
            remember_listing(run, listing, stamp)
    elif listing.tasks >= _FEWEST_TASKS_REMEMBERED:
        remember_listing(run, listing, stamp)
    return listing


def remember_end(handle: RunHandle) -> None:
    """For whoever has watched a run to its end, so that the first `launch ls` is as quick as later ones."""
    if len(handle.statuses) >= _FEWEST_TASKS_REMEMBERED and not handle.is_active:
        stamp, listing = listing_stamp(handle.run), read_listing(handle.run)
        if listing.state != State.RUNNING:
            remember_listing(handle.run, listing, stamp)


def _moment(text: str) -> float:
    try:
        if "-" in text[4:5]:
            return datetime.fromisoformat(text).timestamp()
        if text.strip()[-1:].isalpha():
            return time.time() - Duration.parse(text).seconds
    except (ValueError, OverflowError):
        pass
    raise LaunchError(f"--since: cannot read {text!r}. Give an age, as in 12h or 7d, or a date, as in 2026-03-01.")
