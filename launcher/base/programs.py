"""Asking a vendor's program, which may be broken, or stuck in the driver."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from .errors import Refusal


class ProbeError(Refusal):
    """The probe failed, which says nothing about whether there is a GPU."""


@dataclass(frozen=True)
class Answer:
    program: str
    status: int
    stdout: str
    stderr: str

    def says(self, *phrases: str) -> bool:
        return any(phrase.lower() in f"{self.stdout}{self.stderr}".lower() for phrase in phrases)

    def checked(self) -> str:
        if self.status != 0:
            # The first line of a program's complaint, or the last of a traceback.
            lines = f"{self.stdout}{self.stderr}".strip().splitlines() or [""]
            reason = lines[-1 if self.says("Traceback") else 0]
            raise ProbeError(f"{self.program} exited with status {self.status}: {reason}")
        return self.stdout


def ask(command: Sequence[str], environment: Mapping[str, str], timeout: float, name: str | None = None) -> Answer:
    """Output goes to files, and a killed program is not waited for: one stuck in the kernel never ends."""
    name = name or command[0]
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err, process_group=0
            )
        except OSError as error:
            raise ProbeError(f"{name} does not start ({error.strerror})") from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise ProbeError(f"{name} did not answer in {timeout:g} seconds") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)
        out.seek(0)
        err.seek(0)
        return Answer(name, status, out.read(), err.read())


@contextmanager
def reading(answer: Answer) -> Iterator[str]:
    """Gives the output of a program that succeeded, and blames the program if the block cannot parse it."""
    try:
        yield answer.checked()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ProbeError(f"{answer.program} printed {answer.stdout.strip()[:200]!r}, which is not understood") from None
