"""Starting a run's tasks, and waiting for them."""

import errno
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from ..backends.backend import Backend
from ..control.handle import RunView
from ..control.planning import PlannedTask, backend_notes
from ..store.records import State, TaskStatus
from ..store.runs import Run
from .render.changes import warn
from .render.progress import open_display
from .render.summary import report
from .render.text import printable, say

_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.2


def announce(run: Run, tasks: Sequence[PlannedTask], backend: Backend) -> None:
    cached = sum(planned.hit is not None for planned in tasks)
    say(printable(f"Run {run.id}: {len(tasks)} task{'s' * (len(tasks) != 1)}, {cached} cached"))
    targets = [planned.plan.target for planned in tasks]
    # Tasks that ask for no GPU are worth a line only when they are all there is.
    for target in dict.fromkeys([target for target in targets if target.on_gpu or target.cpu_fallback] or targets):
        say(f"Runs on {target}" + ("" if target.on_gpu or target.cpu_fallback else " (no GPU was asked for)"))
    for note in backend_notes(tasks, backend):
        say(f"note: {note}")
    warn(planned.plan for planned in tasks)


def record_start(run: Run, tasks: Sequence[PlannedTask]) -> None:
    """Marks the cache hits as done, and sets back to pending whatever an earlier try left."""
    touched = run.touched_tasks()
    for planned in tasks:
        if planned.hit is not None:
            run.set_status(planned.task.id, planned.hit)
        elif planned.task.id in touched:
            earlier = run.status(planned.task.id)
            kept = {name: getattr(earlier, name) for name in ("attempts", "seconds", "cost", "too_large", "key")}
            run.set_status(planned.task.id, TaskStatus(**kept))


@contextmanager
def stop_requests(*, detach: bool) -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and hang-ups. Entered before submitting, so that none leaves a run unwatched."""
    received: list[int] = []
    # A signal that is ignored stays so, as under nohup.
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    numbers = [] if detach else [signal.SIGINT, *numbers]

    def note(number: int, frame: object) -> None:
        received.append(number)
        # A way out of a remote submission that takes minutes.
        if received.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def pauses() -> Iterator[None]:
    """Sleeps between the turns of a loop: briefly at first, so that a short run is not kept waiting."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (time.monotonic() - started) / 20)))


def follow(run: Run, stops: list[int], *, detach: bool, as_json: bool) -> int:
    """Returns the exit status."""
    view = RunView(run)
    if detach:
        say("Detached. See `launch status`, `launch logs -f` and `launch cancel`.")
        if as_json:
            report(view, as_json=True)
        else:
            click.echo(run.id)
        return 0
    try:
        _watch(view, stops)
    except OSError as error:
        # A terminal that has closed can fail a write before its hang-up is seen.
        if _asks_to_cancel(view, stops or [signal.SIGHUP] * (error.errno == errno.EIO)):
            view.backend.cancel(run)
        raise
    report(view, as_json=as_json)
    return 0 if view.state == State.SUCCEEDED else 128 + stops[0] if stops else 1


def _asks_to_cancel(view: RunView, stops: Sequence[int]) -> bool:
    """A dropped connection must not cost a remote run its place in the queue."""
    return any(number != signal.SIGHUP or not view.backend.is_remote for number in stops)


def _watch(view: RunView, stops: list[int]) -> None:
    cancelling = False
    with open_display(view) as display:
        for _ in pauses():
            if stops and not _asks_to_cancel(view, stops):
                break
            if stops:
                view.backend.cancel(view.run)
            if stops and not cancelling:
                cancelling = True
                say("Cancelling. Press Ctrl-C again to stop waiting for that.")
            display(view.refresh())
            if not view.active or len(stops) > 1:
                break
