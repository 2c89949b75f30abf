"""The cache: finished outputs by their keys, each with its seal and the log that made it."""

import shutil
from dataclasses import replace
from pathlib import Path

from .home import Home
from .metrics import with_output
from .records import State, TaskStatus
from .runs import Run
from .seals import Seal


def lookup(home: Home, key: str, status: TaskStatus) -> TaskStatus | None:
    """`status` as a cache hit, if the entry is there and is still what was published."""
    folder = home.cache / key
    if (seal := Seal.read(folder)) is None or seal.breach(folder):
        return None
    return with_output(replace(status, state=State.CACHED, key=key, version=seal.version), home, folder)


def entry_log(home: Home, key: str) -> Path:
    return home.cache / f"{key}.log"


def record_hit(run: Run, task_id: str, hit: TaskStatus) -> None:
    """Records a cache hit, with the log that made the entry as the task's own."""
    run.task_folder(task_id).mkdir(exist_ok=True)
    if (log := entry_log(run.home, str(hit.key))).is_file():
        shutil.copyfile(log, run.log(task_id))
    run.set_status(task_id, hit)
