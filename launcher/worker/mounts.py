"""Which of this machine's files a task's container gets."""

import os
from collections import Counter
from pathlib import Path

from .. import hooks
from ..spec.schema import Task
from ..store.home import repository_around
from ..store.runs import Run

# A glob may match thousands of files, and an engine takes a moment over each mount.
_MOST_FILES_OF_A_FOLDER = 16


def hub_folder() -> Path:
    """Where huggingface_hub keeps downloads. Docker gives a container another home folder, so it has to be told."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("HF_HOME") or f"{cache}/huggingface").expanduser()


def mounted_paths(run: Run, task: Task, directory: Path) -> list[Path]:
    """The state folder, the project, the working folder, the task's inputs, the hooks and the hub's downloads."""
    snapshot = run.record.snapshot
    # A snapshot links to the originals of what git ignores.
    projects = [] if snapshot and snapshot.is_sent else [Path(run.record.directory)]
    inputs = [path for name in task.files for path in (Path(name), Path(name).resolve())]
    crowded = {
        folder
        for folder, count in Counter(path.parent for path in set(inputs)).items()
        if count > _MOST_FILES_OF_A_FOLDER
    }
    hub_folder().mkdir(parents=True, exist_ok=True)
    wanted = {
        *(run.home.path, run.home.path.resolve(), directory, Path(hooks.__file__).parent, hub_folder()),
        *(repository_around(folder) or folder for folder in projects),
        *(path.parent if path.parent in crowded else path for path in inputs),
    }
    there = {path for path in wanted if path.exists() and path != Path("/")}
    return sorted(path for path in there if there.isdisjoint(path.parents))
