"""Submitting runs and reading their results, from a script or a notebook."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, cast

from ..base.errors import LaunchError, Refusal, suggest
from ..base.secrets import hide, hide_in
from ..control import resuming, submitting
from ..control.documents import RunDocument, run_document
from ..control.handle import RunHandle
from ..control.history import RunFilter, list_runs
from ..control.requests import JobRequest
from ..control.secrets import declare_secrets
from ..report.comparison import Arrangement, Comparison
from ..report.flat import Cell, flat_table, typed_rows
from ..report.results import Results
from ..spec.schema import Parallel
from ..store import runs as stored
from ..store.history import find_run
from ..store.home import Home
from .machine import gpu_request

# Either as on the command line, or values by their dotted keys.
type Overrides = Sequence[str] | Mapping[str, object]

_log = logging.getLogger("launcher")


def _notify(line: str) -> None:
    _log.log(logging.WARNING if line.startswith("warning: ") else logging.INFO, hide(line))


@contextmanager
def _hiding_secrets() -> Iterator[None]:
    """An error may quote a value, and a notebook keeps its tracebacks."""
    try:
        yield
    except LaunchError as error:
        raise (Refusal if isinstance(error, Refusal) else LaunchError)(hide(str(error))) from None


class Run:
    """A handle on a run. The run does not depend on this object or this process, and each call reads it afresh."""

    def __init__(self, run: stored.Run) -> None:
        """Get one from `submit`, `open` or `runs`."""
        self._home, self.id = run.home, run.id

    def __repr__(self) -> str:
        return f"<launch run {self.id}>"

    def _handle(self) -> RunHandle:
        if not (run := stored.Run(self._home, self.id)).folder.is_dir():
            raise LaunchError(f"run {self.id} has been removed from {self._home.path}.")
        return RunHandle(run, _notify)

    @property
    def name(self) -> str:
        return stored.Run(self._home, self.id).record.name

    def status(self) -> RunDocument:
        """What `launch status --json` prints."""
        return _document(self._handle())

    def wait(self, timeout: float | None = None) -> RunDocument:
        """Waits until the run has ended in whatever state, and returns its status.

        After `timeout` seconds it raises `TimeoutError`. Neither that nor an interrupt stops the run.
        """
        handle, deadline = self._handle(), time.monotonic() + (math.inf if timeout is None else timeout)
        for _ in handle.watch():
            if handle.is_active and time.monotonic() >= deadline:
                raise TimeoutError(f"run {self.id} is still running after {timeout} seconds.")
        return _document(handle)

    def logs(self, task: str | None = None) -> str:
        """The log so far of a step, a task or the whole run. Where there are several, each has a heading."""
        handle = self._handle()
        tasks = handle.select(task)
        found = [(each, path.read_text("utf-8", "replace")) for each, path in handle.logs(tasks) if path.exists()]
        return "\n".join(f"==> {each.label} <==\n" * (len(tasks) > 1) + text for each, text in found if text)

    def cancel(self, task: str | None = None) -> None:
        """Stops the run, or one step or task of it, and waits until that has ended."""
        handle = self._handle()
        handle.cancel() if task is None else handle.cancel_tasks(handle.select(task))

    def resume(self, overrides: Overrides = (), *, code: bool = False, max_cost: float | None = None) -> Self:
        """As `launch resume --detach`."""
        request = resuming.ResumeRequest(overrides=_texts(overrides), takes_code=code, max_cost=_budget(max_cost))
        with _hiding_secrets():
            resuming.resume(self._handle().run, request, _notify)
        return self

    def fetch(self, task: str | None = None, to: str | os.PathLike[str] | None = None) -> dict[str, Path]:
        """Brings outputs to this machine, and copies them into the folder `to`. Returns each by its task's id."""
        handle = self._handle()
        return handle.fetch(handle.select(task), None if to is None else Path(to))

    def table(self) -> list[dict[str, Cell]]:
        """A flat dict for each task, with its point and its metrics, for `polars.DataFrame` or `pandas.DataFrame`."""
        handle = self._handle()
        comparison = Comparison([Results(handle.run, handle.tasks(), handle.display)], Arrangement())
        return typed_rows(flat_table(comparison, _notify, for_frames=True))


def submit(
    spec: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    on: str = "local",
    gpu: str | None = None,
    parallel: str | None = None,
    multirun: bool = False,
    tags: Sequence[str] = (),
    force: Sequence[str] = (),
    only: Sequence[str] = (),
    check: bool | None = None,
    max_cost: float | None = None,
) -> Run:
    """As `launch run --detach`, whose flags the keywords are."""
    if not isinstance(spec, str | os.PathLike):
        raise LaunchError(f"spec: expected the path of a YAML file, and got a {type(spec).__name__}.")
    if parallel is not None and parallel not in Parallel:
        raise LaunchError(f"parallel: {parallel!r} is not a choice. {suggest(parallel, Parallel)}")
    request = JobRequest(
        spec=Path(spec),
        overrides=_texts(overrides),
        multirun=multirun,
        force=_words(force),
        only=_words(only),
        gpus=[request for card in (gpu.split(",") if gpu else ()) if (request := gpu_request(card))],
        parallel=None if parallel is None else Parallel(parallel),
        on=on,
    )
    declare_secrets(request.spec, request.overrides)
    with _hiding_secrets():
        return Run(submitting.submit(request, _notify, check=check, max_cost=_budget(max_cost), tags=_words(tags)).run)


def open(run: str | None = None) -> Run:
    """By its id, a unique part of that, or its name. By default the latest run."""
    return Run(find_run(Home.find(), run))


def runs(
    *, name: str | None = None, since: str | None = None, state: str | None = None, tags: Sequence[str] = ()
) -> list[Run]:
    """As `launch ls`: the project's runs, newest first."""
    wanted, home = RunFilter(name=name, since=since, states=_words(state or ()), tags=_words(tags)), Home.find()
    return [Run(stored.Run(home, listing.run)) for listing in list_runs(wanted, _notify)]


def _document(handle: RunHandle) -> RunDocument:
    handle.check_outputs()
    return cast(RunDocument, hide_in(run_document(handle)))


def _words(given: Sequence[str]) -> list[str]:
    """One string is one word, and not its letters."""
    return [given] if isinstance(given, str) else list(map(str, given))


def _texts(overrides: Overrides) -> list[str]:
    """JSON keeps each value's type, and keeps a text with commas in it one value."""
    if not isinstance(overrides, Mapping):
        return _words(overrides)
    return [f"{key}={json.dumps(value, default=_plain, ensure_ascii=False)}" for key, value in overrides.items()]


def _plain(value: object) -> object:
    if isinstance(value, range):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # numpy's numbers and arrays have this.
    if as_list := getattr(value, "tolist", None):
        return as_list()
    raise LaunchError(
        f"an override cannot have the type {type(value).__name__}. Use text, numbers, paths, lists and dicts."
    )


def _budget(max_cost: float | None) -> float | None:
    if max_cost is not None and not 0 < max_cost < math.inf:
        raise LaunchError(f"max_cost: {max_cost!r} is not a number above zero.")
    return max_cost
