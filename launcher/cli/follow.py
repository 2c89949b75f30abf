"""Following a run in a terminal, where Ctrl-C cancels it."""

import errno
import signal
from contextlib import ExitStack, suppress

import click

from ..base.errors import LaunchError
from ..control.handle import RunHandle
from ..store.records import State
from .render.text import notify, say


class StopSignals(ExitStack):
    """Collects Ctrl-C, SIGTERM and hang-ups from `listen` until the block ends, so that none leaves a run unwatched."""

    def __init__(self, *, detach: bool) -> None:
        super().__init__()
        self.detach = detach
        self.received: list[int] = []

    def listen(self) -> None:
        # A signal that is ignored stays so, as under nohup.
        heeded = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
        for number in [] if self.detach else [signal.SIGINT, *heeded]:
            self.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, frame: object) -> None:
        self.received.append(number)
        # The third Ctrl-C is the way out of a remote submission that takes minutes.
        if self.received.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    def ask_to_cancel(self, handle: RunHandle) -> bool:
        """A dropped connection must not cost a remote run its place in the queue, so a hang-up leaves that alone."""
        return any(number != signal.SIGHUP or not handle.backend.is_remote for number in self.received)


def follow(handle: RunHandle, stops: StopSignals, *, as_json: bool) -> int:
    """Shows the run until it ends, unless it is detached. Returns the exit status."""
    # These are imported only now, while the tasks are starting.
    from ..control.history import remember_end
    from ..control.notifying import has_watcher, notification_command, notify_of_end
    from ..control.strays import end_strays
    from .render.summary import print_summary

    if stops.detach:
        say("Detached. See `launch status`, `launch logs -f` and `launch cancel`.")
        print_summary(handle, as_json=True) if as_json else click.echo(handle.run.id)
        return 0
    try:
        _show_progress(handle, stops)
    except OSError as error:
        # A terminal that has closed can fail a write before its hang-up arrives.
        if error.errno == errno.EIO:
            stops.received.append(signal.SIGHUP)
        if stops.ask_to_cancel(handle):
            handle.request_cancel()
        raise
    if not handle.is_active and handle.state != State.SUCCEEDED:
        end_strays([handle.run], notify)
    # The run's own outcome matters more. The watcher tries to notify too, and logs why it cannot.
    with suppress(LaunchError, OSError):
        remember_end(handle)
        if not handle.is_active and has_watcher(handle.run) and (command := notification_command()):
            notify_of_end(handle.run, command)
    print_summary(handle, as_json=as_json)
    return 0 if handle.state == State.SUCCEEDED else 128 + stops.received[0] if stops.received else 1


def _show_progress(handle: RunHandle, stops: StopSignals) -> None:
    from .render.progress import open_display

    is_cancelling = False
    with open_display(handle) as display:
        for changed in handle.watch():
            display(changed)
            if not stops.received:
                continue
            if not stops.ask_to_cancel(handle):
                return
            handle.request_cancel()
            if not is_cancelling:
                say("Cancelling. Press Ctrl-C again to stop waiting for that.")
            is_cancelling = True
            if len(stops.received) > 1:
                return
