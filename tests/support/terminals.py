"""Runs `launch` in a real terminal, and types into it."""

import os
import pty
import re
import select
from contextlib import contextmanager, suppress

from workspaces import wait_until


class Screen:
    def __init__(self, process, terminal):
        self.process, self._terminal, self._unread = process, terminal, ""

    def type(self, keys):
        os.write(self._terminal, keys.encode())

    def has_shown(self, pattern):
        """Looks for it in what has not been matched yet."""
        has_ended = self.process.poll() is not None
        with suppress(OSError):
            while select.select([self._terminal], [], [], 0.1)[0]:
                self._unread += os.read(self._terminal, 65536).decode(errors="replace").replace("\r", "")
        if match := re.search(pattern, self._unread):
            self._unread = self._unread[match.end() :]
        assert match or not has_ended, self._unread
        return match

    def expect(self, pattern):
        return wait_until(lambda: self.has_shown(pattern))

    def leave(self, status):
        self.type(f"exit {status}\n")
        assert self.process.wait(120) == status


@contextmanager
def terminal(workspace, *arguments):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    workspace.env["TERM"] = "dumb"
    process = workspace.start(*arguments, before=["setsid", "--ctty"], **streams)
    os.close(theirs)
    try:
        yield Screen(process, ours)
    finally:
        os.close(ours)
        process.kill()
        process.wait()
