"""One session over the shared connection, with the agent at its far end. It opens again after it has dropped."""

import atexit
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import IO, Any

from ...base.errors import Refusal
from ..route import Route
from . import bootstrap
from .channel import Channel, Dropped, FarError
from .connection import SSH_FAILED, Connection, Unreachable, last_lines

type Notify = Callable[[str], None]

_CLOSING_SECONDS = 2
_SHORTEST_PAUSE_SECONDS = 1
_LONGEST_ERROR_BYTES = 4096


class Link:
    def __init__(self, route: Route, setup: Sequence[str], extras: Sequence[str]) -> None:
        self.connection = Connection(route)
        self._route, self._setup, self._extras = route, setup, extras
        self._lock, self._session = threading.RLock(), ExitStack()
        self._channel: Channel | None = None
        self._may_prompt = True
        self._failure: Refusal | None = None
        self._retry_at = 0.0
        atexit.register(self.close)

    def call(self, name: str, notify: Notify, **arguments: object) -> Any:
        """For a request that may be repeated, as it is if the link turns out to have dropped since the last one."""
        with self._lock:
            if self._channel is not None:
                with suppress(Unreachable), self.conversation(notify) as channel:
                    return ask_agent(channel, name, **arguments)
            with self.conversation(notify) as channel:
                return ask_agent(channel, name, **arguments)

    @contextmanager
    def conversation(self, notify: Notify) -> Iterator[Channel]:
        """For requests that have to reach the same agent."""
        with self._lock:
            if self._channel is not None and self._channel.has_news:
                # An idle agent says nothing, so this is the end of the link.
                self.close()
            channel = self._channel = self._channel or self._open(notify)
            channel.notify = notify
            try:
                yield channel
            except FarError:
                raise
            except Dropped:
                failure = self._why_ended()
                self.close()
                raise failure from None
            except BaseException:
                # Half a request or half an answer may be under way.
                self.close()
                raise

    def close(self) -> None:
        self._channel = None
        self._session.close()

    def _open(self, notify: Notify) -> Channel:
        """A failure is repeated for a while, so that listing ten runs on a dead host takes one timeout."""
        if self._failure and time.monotonic() < self._retry_at:
            raise self._failure
        started = time.monotonic()
        try:
            return self._start_agent(notify)
        except BaseException as error:
            self.close()
            if isinstance(error, Refusal):
                pause = max(_SHORTEST_PAUSE_SECONDS, time.monotonic() - started)
                self._failure, self._retry_at = error, time.monotonic() + pause
            raise

    def _start_agent(self, notify: Notify) -> Channel:
        may_prompt, self._may_prompt = self._may_prompt, False
        if may_prompt and os.isatty(0) and sys.stderr.isatty():
            self.connection.log_in()
        self._errors = self._session.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        # In a session of its own, so that Ctrl-C leaves the link for the cancel to travel over.
        self._process = subprocess.Popen(
            self.connection.command("sh", "-T", "-oBatchMode=yes"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            start_new_session=True,
        )
        self._session.callback(_end, self._process)
        assert self._process.stdin and self._process.stdout
        with self._process.stdin as requests, self._process.stdout as answers:
            _write(requests, bootstrap.script(self._route, self._setup, self._extras))
            self._follow_script(answers, requests, notify)
            channel = Channel(os.dup(answers.fileno()), os.dup(requests.fileno()))
        self._session.callback(channel.close)
        return channel

    def _follow_script(self, answers: IO[bytes], requests: IO[bytes], notify: Notify) -> None:
        """Returns once the script has said that the agent starts."""
        host = self.connection.host
        for line in answers:
            mark, _, rest = line.decode(errors="replace").strip().partition(" ")
            word, _, text = rest.partition(" ") if mark == bootstrap.MARK else ("", "", "")
            if word == "ready":
                return
            if word == "code":
                _write(requests, bootstrap.packed_launcher())
            elif word == "note":
                notify(f"{host}: {text}")
            elif word == "error":
                said = f" ({last_lines(errors)})" if (errors := self._read_errors()).strip() else ""
                raise Refusal(f"launch cannot start on {host}: {text}{said}. Correct the site, or that machine.")
        raise self._why_ended()

    def _why_ended(self) -> Unreachable:
        errors = self._read_errors()
        if self._process.returncode in (SSH_FAILED, None) or self._process.returncode < 0:
            return self.connection.failure(errors)
        return Unreachable(f"launch ended on {self.connection.host} with no answer: {last_lines(errors)}.")

    def _read_errors(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)
        self._errors.seek(max(0, os.fstat(self._errors.fileno()).st_size - _LONGEST_ERROR_BYTES))
        return self._errors.read().decode(errors="replace")


@cache
def link_to(route: Route, setup: tuple[str, ...], extras: tuple[str, ...]) -> Link:
    """All the runs of a site that one process looks at share a link."""
    return Link(route, setup, extras)


def ask_agent(channel: Channel, name: str, **arguments: object) -> Any:
    channel.send(call=name, arguments=arguments)
    return channel.receive()["value"]


def _write(requests: IO[bytes], data: bytes) -> None:
    """If ssh has ended, the reader finds that out, and why."""
    with suppress(BrokenPipeError):
        while data:
            data = data[requests.write(data) :]


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.wait()
