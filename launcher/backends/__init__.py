"""Where tasks run. A backend is a subclass of `Backend` with an entry point in the group `launcher.backends`."""

from .backend import Activity, Backend
from .claims import claim, is_claimed, still_running

__all__ = ["Activity", "Backend", "claim", "is_claimed", "still_running"]
