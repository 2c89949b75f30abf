"""Finding runs, and what `launch ls` says of each, without validating their records: there may be thousands."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import LaunchError, suggest
from ..base.files import open_regular, write_text
from .changes import CHANGES_FILE, note_change
from .home import Home
from .records import State
from .runs import RECORD_FILE, STATUS_FILE, Run, run_ids, state_of_all

_LISTING_FILE = "listing.json"
_MOST_IDS_SHOWN = 5


class UnknownRun(LaunchError):
    pass


class Listing(NamedTuple):
    """The fields are the keys of `launch ls --json`."""

    run: str
    name: str
    # As the statuses have it. A run that they show as running may have lost its workers, which only a backend knows.
    state: State
    created: float
    backend: str
    commit: str | None
    overrides: list[str]
    tags: list[str]
    tasks: int


def remembered_listing(run: Run) -> Listing | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stamp, fields = _load(f"{run.home.runs}/{run.id}/{_LISTING_FILE}")
        if stamp == listing_stamp(run):
            return Listing(**fields | {"state": State(fields["state"])})
    return None


def read_listing(run: Run) -> Listing:
    """Raises `LaunchError` if the run's record is damaged."""
    folder = f"{run.home.runs}/{run.id}"
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = _load(f"{folder}/{RECORD_FILE}")
        submitted, states = record.get("submitted", {}), {_state(folder, task["id"]) for task in record["tasks"]}
        described = str(record["name"]), state_of_all(states), float(record["created"]), str(record["backend"])
        history = submitted.get("commit"), [*submitted.get("overrides", ())], [*record.get("tags", ())]
        return Listing(run.id, *described, *history, len(record["tasks"]))
    # This finds the spare copy of the record, counts a damaged status as a failure, or says what is wrong.
    return _validated_listing(run)


def _validated_listing(run: Run) -> Listing:
    record, submitted = run.record, run.record.submitted
    state = state_of_all({run.status(task_id).state for task_id in run.tasks})
    history = submitted.commit, [*submitted.overrides], [*record.tags]
    return Listing(run.id, record.name, state, record.created, record.backend, *history, len(record.tasks))


def _load(path: str) -> Any:
    with open_regular(Path(path)) as file:
        return json.loads(file.read())


def _state(folder: str, task_id: str) -> State:
    try:
        return State(_load(f"{folder}/tasks/{task_id}/{STATUS_FILE}")["state"])
    except FileNotFoundError:
        return State.PENDING


def listing_stamp(run: Run) -> int:
    """It grows whenever a status is written, and at each resume."""
    with suppress(FileNotFoundError):
        return os.stat(f"{run.home.runs}/{run.id}/{CHANGES_FILE}").st_size  # noqa: PTH116 (this is a hot loop)
    return 0


def remember_listing(run: Run, listing: Listing, stamp: int) -> None:
    """Of a run that has ended, so that its statuses need not be read again. `stamp` is from before they were."""
    with suppress(OSError):
        write_text(run.folder / _LISTING_FILE, json.dumps([stamp, listing._asdict()]))


def forget_listing(run: Run) -> None:
    """For a resume. The note changes the stamp, in case a listing is about to be saved from before."""
    note_change(run.folder, "")
    (run.folder / _LISTING_FILE).unlink(missing_ok=True)


def find_run(home: Home, text: str | None, *, takes_latest: bool = True) -> Run:
    """By its id, its name or a unique part of its id, or with no text the latest.

    Of several runs with the name, it takes the latest, or without `takes_latest` refuses to choose.
    """
    known = run_ids(home)
    if not known:
        raise LaunchError(f"there are no runs in {home.path}. Start one with `launch run`, or set LAUNCH_HOME.")
    if text is None or text in known:
        return Run(home, text or known[-1])
    names, named = dict[str, None](), []
    for run_id in reversed(known):
        with suppress(LaunchError):
            names[name := (remembered_listing(run := Run(home, run_id)) or read_listing(run)).name] = None
            named += [run_id] * (name == text)
        if named and takes_latest:
            break
    matches = named or [run_id for run_id in reversed(known) if text and text in run_id]
    if len(matches) > 1:
        shown = ", ".join(matches[:_MOST_IDS_SHOWN]) + ", ..." * (len(matches) > _MOST_IDS_SHOWN)
        raise LaunchError(f"{text!r} could be any of {len(matches)} runs: {shown}. Give a unique part of an id.")
    if not matches:
        choices = [*list(names)[:10], *known[-10:]]
        raise UnknownRun(f"there is no run {text!r} in {home.path}. {suggest(text, choices)}")
    return Run(home, matches[0])
