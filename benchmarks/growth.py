"""Measures CPU seconds (user and system) for some work and for ten times as much, and fails if any grew over 12 times.

"All" counts every process, the supervisor, workers and commands included. "Alone" is the `launch` command by itself.
"""

import argparse
import ctypes
import json
import os
import pty
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import chdir, suppress
from pathlib import Path

from launcher.cli.render.text import table

BAR = 12
LAUNCH = [sys.executable, "-P", "-m", "launcher"]
PR_SET_CHILD_SUBREAPER = 36
FILES_FOR_EACH_TASK = 10

type Seconds = dict[str, float]


def write_spec(steps: Mapping[str, object]) -> None:
    Path("spec.yaml").write_text(json.dumps({"steps": steps}))


def drain(screen: int) -> None:
    with suppress(OSError):
        while os.read(screen, 1 << 16):
            pass
    os.close(screen)


def launch(*arguments: str) -> float:
    """Runs a command in a terminal, so that it draws its progress bars, and returns its own CPU seconds."""
    screen, terminal = pty.openpty()
    process = subprocess.Popen([*LAUNCH, *arguments], stdout=terminal, stderr=terminal)
    os.close(terminal)
    threading.Thread(target=drain, args=[screen], daemon=True).start()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"`launch {' '.join(arguments)}` exited with {process.returncode}.")
    return usage.ru_utime + usage.ru_stime


def orphans() -> float:
    """Waits for the supervisor, which has become a child of this process. Its time includes its workers'."""
    total = 0.0
    with suppress(ChildProcessError):
        while True:
            total += sum(os.wait4(-1, 0)[2][:2])
    return total


def waiting_run(count: int, *flags: str) -> Seconds:
    write_spec({"a": {"command": ["true"], "shards": count}})
    alone = launch("run", "spec.yaml", *flags)
    return {"all": alone + orphans(), "alone": alone}


def budget(count: int) -> Seconds:
    Path("site.yaml").write_text("prices: {cpu: 0.1}")
    return waiting_run(count, "--max-cost", "100")


def gc(count: int) -> Seconds:
    """Removes `count` cache entries beside an active run, of which `count` tasks have ended."""
    skipped = {"command": ["true"], "needs": ["gate"], "shards": count}
    write_spec({"gate": {"command": ["false"]}, "skipped": skipped, "long": {"command": ["sleep", "3600"]}})
    launch("run", "spec.yaml", "--detach")
    try:
        while len(list(Path().glob(".launch/runs/*/tasks/*/status.json"))) < count + 3:
            time.sleep(0.2)
        entries = [Path(f".launch/cache/v1/command-{index:024x}") for index in range(count)]
        for entry in entries:
            entry.mkdir()
        seconds = launch("gc")
        if any(entry.exists() for entry in entries):
            sys.exit("`launch gc` left entries that no run uses.")
        return {"alone": seconds}
    finally:
        launch("cancel")
        orphans()


def publish(count: int) -> Seconds:
    script = f'cd "$LAUNCH_OUTPUT"; seq {FILES_FOR_EACH_TASK * count} | split -l 1 -a 6'
    write_spec({"a": {"command": ["sh", "-c", script], "cache": True}})
    return {"all": launch("run", "spec.yaml") + orphans()}


WORK: dict[str, Callable[[int], Seconds]] = {"run": waiting_run, "max-cost": budget, "gc": gc, "publish": publish}


def measure(work: Callable[[int], Seconds], count: int) -> Seconds:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("site.yaml").write_text("{}")
        os.environ.update(LAUNCH_HOME=f"{folder}/.launch", LAUNCH_SITE=f"{folder}/site.yaml", TERM="xterm")
        return work(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", choices=list(WORK), help="by default all")
    parser.add_argument("--tasks", type=int, default=300, help="the smaller number of tasks")
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    rows, ratios = [], []
    for name in arguments.work or WORK:
        small, large = (measure(WORK[name], count) for count in (arguments.tasks, 10 * arguments.tasks))
        for part in small:
            ratios.append(large[part] / small[part])
            rows.append((name, part, f"{small[part]:.2f}", f"{large[part]:.2f}", f"{ratios[-1]:.1f}"))
    print(table(("work", "processes", f"{arguments.tasks} tasks", f"{10 * arguments.tasks} tasks", "ratio"), rows))
    sys.exit(max(ratios) > BAR)


if __name__ == "__main__":
    main()
