"""Checking, when a run is planned, that the harness knows the tasks. A child process asks, as the harness is heavy."""

import json
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path

from launcher.lane import LaneError

from ...inputs.child_process import ask_child
from ...inputs.hub_assets import file_digest
from .settings import Settings


def require_known_tasks(settings: Settings) -> None:
    """A folder that an earlier step has yet to write is checked when the task runs."""
    folder = settings.task_folder and settings.task_folder.absolute()
    if folder and not folder.exists():
        return
    own = [(str(path), file_digest(path)) for path in sorted(folder.rglob("*.yaml"))] if folder else []
    known = ask_child("lanes.tasks.names.known_tasks", str(folder or ""), [version("lm-eval"), own])
    assert isinstance(known, list)
    refuse_unknown(settings, known)


def refuse_unknown(settings: Settings, known: list[str]) -> None:
    for name in settings.tasks:
        if name not in known:
            close = "".join(f"Did you mean {json.dumps(each)}? " for each in get_close_matches(name, known, 1))
            fix = "`lm-eval ls tasks` lists the harness's own. For yours, set `task_folder`."
            raise LaneError(f"there is no task {json.dumps(name)}. {close}{fix}", key="tasks")


def known_tasks(folder: str) -> list[str]:
    """Runs in the child."""
    from lm_eval.tasks import TaskManager

    return list(TaskManager(include_path=Path(folder) if folder else None).all_tasks)
