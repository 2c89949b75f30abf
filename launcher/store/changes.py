"""The list of the tasks whose statuses were written, so that a watcher of a large run need not read them all.

It is only a hint: an append is lost on a full disk, and can be on NFS when two hosts make one at once.
"""

from contextlib import suppress
from pathlib import Path

CHANGES_FILE = "changes"


def note_change(run_folder: Path, task_id: str) -> None:
    with suppress(OSError), (run_folder / CHANGES_FILE).open("ab", buffering=0) as file:
        file.write(f"{task_id}\n".encode())


class Changes:
    """Reads what is noted from now on."""

    def __init__(self, run_folder: Path) -> None:
        self._path, self._offset = run_folder / CHANGES_FILE, 0
        with suppress(OSError):
            self._offset = self._path.stat().st_size

    def take(self) -> list[str]:
        """The ids that were noted since the last call."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, _ = file.read().split(b"\n")
            self._offset += sum(len(line) + 1 for line in lines)
            return [line.decode(errors="replace") for line in lines]
        return []
