"""Recording how a run was asked for: the command line, the git commit, and what had not been committed."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..base.errors import LaunchError
from ..base.files import open_regular
from ..base.secrets import hide_likely_secrets
from .git import git, try_git
from .home import repository_around
from .project import is_source
from .records import Submitted
from .runs import Run

_MOST_DIFF_CHARACTERS = 4 * 2**20
_LARGEST_NEW_FILE_BYTES = 256 * 1024
# The user's settings must not change the form of the diff, or run another program for it.
_DIFF_OPTIONS = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-relative", "--src-prefix=a/", "--dst-prefix=b/")


def describe_submission(
    run: Run, command_line: Sequence[str], overrides: Sequence[str], notify: Callable[[str], None]
) -> Submitted:
    """Also writes the diff into the run's folder."""
    commit = name = None
    if root := repository_around(Path.cwd()):
        try:
            commit, diff = _commit_and_diff(root)
        except LaunchError as error:
            notify(f"warning: the run does not record its git commit: {error}")
        else:
            name = _write_diff(run, diff, notify) if diff else None
    words, shown_overrides = (tuple(map(hide_likely_secrets, each)) for each in (command_line, overrides))
    return Submitted(time=time.time(), command_line=words, overrides=shown_overrides, commit=commit, diff=name)


def _commit_and_diff(root: Path) -> tuple[str | None, str]:
    """A repository that has no commit yet has neither."""
    if not (commit := (try_git(root, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip()):
        git(root, "rev-parse", "--git-dir")
        return None, ""
    diff = git(root, "--no-optional-locks", "diff-index", "--patch", *_DIFF_OPTIONS, "HEAD", "--")
    for name in git(root, "ls-files", "-z", "--others", "--exclude-standard").split("\0"):
        # Other new files may be data, results or credentials. A name with odd characters would need git's quoting.
        is_wanted = re.fullmatch(r"[\w./+@-]+", name) and not re.search(r"(^|/)(\.|site-packages/)", name)
        if is_wanted and len(diff) <= _MOST_DIFF_CHARACTERS and is_source(str(root / name)):
            diff += _new_file_diff(root, name)
    return commit, diff


def _new_file_diff(root: Path, name: str) -> str:
    with suppress(OSError), open_regular(root / name) as file:
        data = file.read(_LARGEST_NEW_FILE_BYTES + 1)
        if data and len(data) <= _LARGEST_NEW_FILE_BYTES and b"\0" not in data:
            lines, mode = os.fsdecode(data).removesuffix("\n").split("\n"), os.access(root / name, os.X_OK)
            header = f"diff --git a/{name} b/{name}\nnew file mode {100755 if mode else 100644}\n"
            header += f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1,{len(lines)} @@\n"
            ending = "" if data.endswith(b"\n") else "\\ No newline at end of file\n"
            return header + "".join(f"+{line}\n" for line in lines) + ending
    return ""


def _write_diff(run: Run, diff: str, notify: Callable[[str], None]) -> str:
    """Returns the file's name. Each submission of a run has its own."""
    number = len(list(run.folder.glob("uncommitted*.diff")))
    name, diff = f"uncommitted{f'-{number}' if number else ''}.diff", hide_likely_secrets(diff)
    if len(diff) > _MOST_DIFF_CHARACTERS:
        notify(f"note: the uncommitted changes are large, so {run.folder / name} has only the first 4 MiB of them.")
    (run.folder / name).write_bytes(os.fsencode(diff[:_MOST_DIFF_CHARACTERS]))
    return name
