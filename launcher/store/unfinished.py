"""Where a task's work is until it is whole."""

from contextlib import suppress
from pathlib import Path

from .records import TaskStatus
from .runs import Run


class WorkingPlaces:
    """Work for the cache is done in a folder that is named by its key. Any other is done in the run's folder."""

    def __init__(self, run: Run, task_id: str) -> None:
        self._run, self._folder = run, run.task_folder(task_id)
        # It holds what sets the folders' names apart, once the task has had to leave its first ones.
        self.suffix_file = self._folder / "folder-suffix"
        self.suffix = ""
        with suppress(FileNotFoundError):
            self.suffix = self.suffix_file.read_text()

    @property
    def own(self) -> Path:
        return self._folder / f"partial{self.suffix}"

    def for_key(self, key: str, *, is_shared: bool) -> Path:
        """A shared folder serves all runs, so that a new run also continues from a lane's checkpoint."""
        if self.suffix:
            return self._folder / f"{key}{self.suffix}.partial"
        return self._run.home.cache / (f"{key}.partial" if is_shared else f"{key}.{self._run.id}.partial")

    def possible(self, key: str | None) -> list[Path]:
        """In the order in which a worker would go on from them."""
        return [self.own, *(self.for_key(key, is_shared=is_shared) for is_shared in (False, True) if key)]


def holds_work(folder: Path) -> bool:
    """A working folder that has become a link leads to what another attempt or run has published."""
    return folder.is_dir() and not folder.is_symlink()


def unfinished_output(run: Run, task_id: str, status: TaskStatus) -> Path | None:
    """The folder with what a task has written so far, if that is on this machine."""
    return next(filter(holds_work, WorkingPlaces(run, task_id).possible(status.key)), None)
