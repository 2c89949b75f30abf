"""Running git for a snapshot."""

import os
import subprocess
from pathlib import Path

from ..base.errors import LaunchError

# Each of these would lead git to another repository than that of its working folder. A git hook has some of them set.
REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
)

_SECONDS = 120


class GitFailed(LaunchError):
    """The message is git's own."""


def git(folder: Path, *arguments: str, given: str = "") -> str:
    """git's output, with `given` as its input."""
    env = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    command, data = ["git", *arguments], os.fsencode(given)
    try:
        result = subprocess.run(
            command, cwd=folder, env=env, input=data, capture_output=True, timeout=_SECONDS, check=False
        )
    except FileNotFoundError:
        raise LaunchError("git is needed to tell which files are ignored, and it is not installed.") from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"git took {_SECONDS} seconds over {folder}. Run launch from the project's folder.") from None
    if result.returncode:
        raise GitFailed(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return os.fsdecode(result.stdout)


def try_git(folder: Path, *arguments: str) -> str | None:
    """None if git fails."""
    try:
        return git(folder, *arguments)
    except GitFailed:
        return None
