"""Where tasks run. A backend is a subclass of `Backend` with an entry point in the group `launcher.backends`."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from ..hardware.target import Target
from ..plugins import BACKENDS, load
from ..spec.schema import Resources
from ..store.runs import Run


class Backend(ABC):
    @abstractmethod
    def target(self, resources: Resources) -> Target:
        """What a task would run on. Raises `Refusal` where there is no such thing."""

    @abstractmethod
    def request(self, resources: Resources, target: Target) -> str:
        """What would be reserved for it, for `plan` to show."""

    @abstractmethod
    def notes(self, resources: Resources) -> list[str]:
        """Where the backend cannot give quite what was asked."""

    @abstractmethod
    def submitting(self, run: Run) -> AbstractContextManager[None]:
        """Claims the run, so that the block can write its records, and then starts its pending tasks."""

    @abstractmethod
    def is_active(self, run: Run) -> bool:
        """Whether anything may still change the run's statuses."""

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Asks for the run to stop, and returns at once."""


def load_backend(name: str) -> Backend:
    return load(BACKENDS, name)()
