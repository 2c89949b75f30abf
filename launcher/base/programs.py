"""Running a vendor's tool, such as nvidia-smi, which may be broken or may hang inside the driver."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from .errors import Refusal
from .frozen import frozen


class ProbeError(Refusal):
    """A tool failed, so it is not known whether the machine has a GPU."""


@frozen
class Answer:
    """The exit status and output of a tool that ran to its end."""

    program: str
    status: int
    stdout: str
    stderr: str

    def says(self, *phrases: str) -> bool:
        """Whether the output contains any of the phrases, ignoring case."""
        return any(phrase.lower() in f"{self.stdout}{self.stderr}".lower() for phrase in phrases)

    def checked(self) -> str:
        """The standard output. Raises `ProbeError` if the tool failed."""
        if self.status != 0:
            # The reason is on the first line of an error message, but on the last line of a Python traceback.
            lines = f"{self.stdout}{self.stderr}".strip().splitlines() or [""]
            reason = lines[-1 if self.says("Traceback") else 0]
            raise ProbeError(f"{self.program} exited with status {self.status}: {reason}")
        return self.stdout


def _file_in_memory() -> IO[str]:
    """It is on no disk, so `cancel` can ask Slurm when every disk is full. Not every Python has `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"output", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+", errors="replace")


def ask(command: Sequence[str], environment: Mapping[str, str], timeout: float, name: str | None = None) -> Answer:
    """Runs a tool and returns its answer. `name` is what error messages call it.

    A process that is stuck in the kernel survives SIGKILL. So its output goes to files and not to pipes, and after the
    timeout it is killed and given only a second to end.
    """
    name = name or command[0]
    with _file_in_memory() as out, _file_in_memory() as err:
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
    """Yields the output of a tool that succeeded. A parsing error in the block becomes a `ProbeError`."""
    try:
        yield answer.checked()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ProbeError(f"{answer.program} printed {answer.stdout.strip()[:200]!r}, which is not understood") from None
