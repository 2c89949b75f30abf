"""Where tasks run. A backend is a subclass of `Backend` with an entry point in the group `launcher.backends`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..hardware.target import Target
from ..spec.schema import Resources, Task
from ..store.records import Cause, TaskStatus
from ..store.runs import Run


@dataclass(frozen=True)
class NoSettings:
    pass


@dataclass(frozen=True, kw_only=True)
class Activity:
    # Whether anything may still change the run's statuses.
    is_active: bool
    # Tasks that nothing will run any more, and what to say of one that is unfinished.
    ended: Mapping[str, tuple[Cause, str]] = field(default_factory=dict)
    # Why a task is in the queue.
    waiting: Mapping[str, str] = field(default_factory=dict)
    # The backend did not answer, so the statuses may be stale.
    problem: str | None = None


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
        # For an hour, by card and for "cpu".
        self.prices: dict[str, float] = {}

    def inherited(self) -> Mapping[str, str]:
        """The environment that a job gets from the submitter."""
        return os.environ

    def has_secret(self, name: str) -> bool:
        return bool(os.environ.get(name))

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
        """Where the backend cannot give quite what was asked."""

    @abstractmethod
    def submitting(self, run: Run) -> AbstractContextManager[None]:
        """Claims the run, so that the block can write its records, and then starts its pending tasks."""

    @abstractmethod
    def poll(self, run: Run, unfinished: Collection[str]) -> Activity:
        """Called often, and before the statuses are read, which it brings up to date if they are kept elsewhere."""

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Asks for the run to stop, and does not wait for that."""

    def fetch_logs(self, run: Run, task_ids: Collection[str]) -> None:  # noqa: B027 (most backends share files)
        """Brings these logs up to date in the state folder."""

    def fetch_output(self, run: Run, status: TaskStatus) -> None:  # noqa: B027
        """Brings a finished task's output into the state folder."""
