"""Runs whole processes, and watches their time, memory and disk space from outside."""

import json
import os
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
LAUNCH = [sys.executable, "-P", "-m", "launcher"]
SAMPLE_SECONDS = 0.2


@dataclass
class Measured:
    # A Unix time, as are the keys of the samples.
    started: float = field(default_factory=time.time)
    seconds: float = 0
    exit_status: int | None = None
    # What `launch --json` printed.
    document: dict[str, Any] = field(default_factory=dict)
    # The resident memory of all the processes together, by the time at which it was read.
    memory_mib: dict[float, float] = field(default_factory=dict)

    def peak_mib(self, task: Mapping[str, Any]) -> float:
        return peak_between(self.memory_mib, task["started"], task["finished"])


type Observer = Callable[[Measured, Sequence[psutil.Process]], None]


def peak_between(samples: Mapping[float, float], start: float, end: float) -> float:
    return max((value for when, value in samples.items() if start <= when <= end), default=0)


def _process_tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [root, *root.children(recursive=True)]
    return []


def _resident_mib(processes: Sequence[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20


def disk_mib_beside_models(folder: Path, processes: Sequence[psutil.Process]) -> float:
    """The space of the files in `folder` outside any `model/`, and of the nameless files that the processes hold."""
    files = []
    for parent, folders, names in folder.walk():
        folders[:] = set(folders) - {"model"}
        for name in names:
            with suppress(OSError):
                files.append((parent / name).lstat())
    for process in processes:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if stat.S_ISREG((status := descriptor.stat()).st_mode) and status.st_nlink == 0:
                        files.append(status)
    return 512 * sum({(status.st_dev, status.st_ino): status.st_blocks for status in files}.values()) / 2**20


def measure_command(
    command: Sequence[str | Path],
    env: Mapping[str, str],
    stdout: IO[bytes],
    stderr: IO[bytes] | None = None,
    observe: Observer = lambda *_: None,
) -> Measured:
    """`observe` is called after each sample, and once more when the command has ended."""
    measured = Measured()
    with subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            processes = _process_tree(root)
            measured.memory_mib[time.time()] = _resident_mib(processes)
            observe(measured, processes)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
    measured.seconds, measured.exit_status = time.time() - measured.started, process.returncode
    observe(measured, [])
    return measured


def launch_environment(home: Path) -> dict[str, str]:
    """Without a compilation cache of the user's, the one in `home` is used."""
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return inherited | {"LAUNCH_HOME": str(home)}


def measure_launch(
    arguments: Sequence[str],
    env: Mapping[str, str],
    stderr: IO[bytes] | None = None,
    observe: Observer = lambda *_: None,
) -> Measured:
    with tempfile.TemporaryFile() as output:
        measured = measure_command([*LAUNCH, *arguments, "--json"], env, output, stderr, observe)
        output.seek(0)
        measured.document = json.loads(output.read() or "{}")
    return measured
