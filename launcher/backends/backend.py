"""What a backend has to do."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

from ..base.errors import LaunchError
from ..base.frozen import frozen, frozen_kw_only
from ..hardware.target import Target
from ..software.containers import Engine
from ..spec.schema import Resources, Task
from ..store.records import Cause, TaskStatus
from ..store.runs import Run

if TYPE_CHECKING:
    from ..store.garbage import Garbage


@frozen
class NoSettings:
    pass


@frozen_kw_only
class Activity:
    """What the backend knows of a run that the stored statuses do not say."""

    # Whether anything may still change the run's statuses.
    is_active: bool
    # Tasks whose job has ended, each with the cause and the detail to report if it recorded no result.
    ended: Mapping[str, tuple[Cause, str]] = field(default_factory=dict)
    # By task id, why the task is still in the queue.
    waiting: Mapping[str, str] = field(default_factory=dict)
    # Set if the backend did not answer, in which case the statuses may be stale.
    problem: str | None = None
    # With a problem: not even the statuses can be read, so nothing is known of the tasks that had not ended.
    is_unknown: bool = False


@frozen_kw_only
class Terminal:
    """What `launch shell` asks for."""

    resources: Resources
    # The state folder, the run and the task whose environment it gets, if any.
    home: str = ""
    run: str | None = None
    task: str | None = None


class Backend(ABC):
    # A dataclass, for the keys of a site that uses this backend.
    settings_type: ClassVar[type] = NoSettings
    # Jobs start later and elsewhere, so their code is copied at submit.
    is_remote: ClassVar[bool] = False
    # Jobs see this machine's files, the state folder among them.
    shares_files: ClassVar[bool] = True

    def __init__(self, name: str, settings: Any) -> None:
        self.name = name
        self.settings = settings
        # The prices for an hour, by card and for "cpu".
        self.prices: dict[str, float] = {}
        # Takes a line for the user, as about something slow that is being done.
        self.notify: Callable[[str], None] = lambda line: None

    @classmethod
    def for_site(cls, name: str, settings: Any) -> "Backend":
        """The backend that serves a site with these settings."""
        return cls(name, settings)

    @property
    def sizes_lanes(self) -> bool:
        """Whether a lane has to ask for its memory and CPUs, since a scheduler's defaults are too small."""
        return self.is_remote

    @property
    def engine(self) -> Engine | None:
        """What the site says runs containers."""
        return getattr(self.settings, "containers", None)

    def inherited(self) -> Mapping[str, str]:
        """The environment that a job gets from the submitter."""
        return os.environ

    def has_secret(self, name: str) -> bool:
        return bool(os.environ.get(name))

    def require(self, tasks: Sequence[Task]) -> None:  # noqa: B027
        """Raises `LaunchError` if one of these tasks, which are about to be submitted, would lack something there."""

    def offered_cards(self) -> list[str]:
        """The names that `--gpu auto` chooses from."""
        return []

    @abstractmethod
    def target(self, resources: Resources) -> Target:
        """What a task would run on. Raises `Refusal` where there is no such thing."""

    @abstractmethod
    def requests(self, tasks: Sequence[Task]) -> dict[str, str]:
        """By task id, what would be asked for, for `plan` to show."""

    @abstractmethod
    def notes(self, resources: Resources) -> list[str]:
        """Notes for the user, where the backend cannot give quite what was asked for."""

    @abstractmethod
    def submitting(self, run: Run) -> AbstractContextManager[None]:
        """Claims the run, so that the block can write its records, and then starts its pending tasks."""

    @abstractmethod
    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        """Called often, just before the statuses are read. If they are kept elsewhere, it brings them up to date."""

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Asks for the run to stop, and does not wait for that."""

    def cancel_tasks(self, run: Run, task_ids: Collection[str]) -> None:
        """Asks for these tasks to stop or never to start, and does not wait for that. The others go on."""
        raise LaunchError(f"the backend {self.name} cannot cancel single tasks. Cancel the whole run.")

    def open_terminal(self, terminal: Terminal) -> int:
        """Returns the shell's exit status, unless the shell takes this process's place."""
        raise LaunchError(f"the backend {self.name} cannot open a shell. Run the spec here, or on an SSH box.")

    def remove_run(self, run: Run) -> None:  # noqa: B027
        """Removes the backend's own copy of an ended run's folder, and nothing that other runs may share."""

    def has_strays(self, run: Run) -> bool:
        """For a run that has ended, whether it left processes behind. `cancel` is to end those too."""
        return False

    def collect_garbage(
        self, runs: Sequence[Run], ended: Collection[str], notify: Callable[[str], None], *, dry_run: bool
    ) -> list["Garbage"]:
        """Removes what the backend stores elsewhere for these runs. `ended` has the ids of all runs that have ended."""
        return []

    def fetch_logs(self, run: Run, task_ids: Collection[str]) -> None:  # noqa: B027 (most backends share files)
        """Brings these logs up to date in the state folder."""

    def fetch_output(self, run: Run, status: TaskStatus) -> None:  # noqa: B027
        """Brings a finished task's output into the state folder."""

    def fetch_unfinished(self, run: Run, task_id: str, status: TaskStatus) -> None:  # noqa: B027
        """Brings what a task had written when it failed or was cancelled into the state folder."""
