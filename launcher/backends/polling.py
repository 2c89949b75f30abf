"""Asking often at first, so that a short run is not kept waiting, and less often as the wait goes on."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .backend import Activity


@dataclass(kw_only=True)
class Backoff:
    """The pause is a share of the time waited so far, within bounds in seconds."""

    shortest: float
    longest: float
    share: float
    started: float = field(default_factory=time.monotonic)

    @property
    def pause(self) -> float:
        return min(max(self.share * (time.monotonic() - self.started), self.shortest), self.longest)

    def sleep(self, at_least: float = 0) -> None:
        time.sleep(min(max(self.pause, at_least), self.longest))


class ThrottledPoll:
    """Repeats a scheduler's last answer until the pause is over."""

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._answer: Activity | None = None
        self._answered_at = 0.0

    def __call__(self, ask: Callable[[], Activity], *, is_urgent: bool = False) -> Activity:
        pause = self._backoff.shortest if is_urgent else self._backoff.pause
        if self._answer is None or time.monotonic() - self._answered_at >= pause:
            self._answer, self._answered_at = ask(), time.monotonic()
        return self._answer
