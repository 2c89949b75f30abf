"""Finding, on a lane's ladder, the settings that fit a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..hardware.memory import with_margin
from ..lane import Context, Lane
from .rehearsal import CompileError, Counting

AUTO = "auto"

type Ladder = dict[str, list[Any]]
type Rung = dict[str, Any]


def ladder_of(lane: Lane[Any], settings: Any, failed: Mapping[str, Any]) -> Ladder:
    """`failed` is the rung of an attempt that ran out of memory. Every setting that can then starts one value lower."""
    ladder = {name: list(values) for name, values in lane.ladder(settings).items()} if lane.ladder else {}
    for name, values in ladder.items():
        if name in failed and failed[name] in values:
            ladder[name] = values[values.index(failed[name]) + 1 :] or values[-1:]
    return ladder


def automatic(ladder: Ladder, settings: Any) -> Ladder:
    """With the settings that the user has fixed kept at their first values."""
    return {name: values if getattr(settings, name) == AUTO else values[:1] for name, values in ladder.items()}


def top(ladder: Ladder) -> Rung:
    return {name: values[0] for name, values in ladder.items()}


def bottom(ladder: Ladder) -> Rung:
    return {name: values[-1] for name, values in ladder.items()}


@dataclass(frozen=True, kw_only=True)
class Fitting:
    lane: Lane[Any]
    settings: Any
    context: Context
    devices: Callable[[], Sequence[Any]]
    origin: Callable[[Path], Any] = lambda _: None
    has_devices: bool = True
    _done: dict[tuple[str, bool], Counting] = field(default_factory=dict)

    def rehearse(self, rung: Rung, *, compiles: bool = True) -> Counting:
        assert self.lane.rehearse is not None
        if (key := (repr(rung), compiles)) not in self._done:
            rehearsal = Counting(
                self.context, self.devices, self.origin, compiles=compiles, has_devices=self.has_devices
            )
            self.lane.rehearse(replace(self.settings, **rung), rehearsal)
            self._done[key] = rehearsal
        return self._done[key]

    def fits(self, rung: Rung, *, compiles: bool = True) -> bool:
        if self.context.memory_bytes is None:
            return True
        try:
            return with_margin(self.rehearse(rung, compiles=compiles).peak_bytes) <= self.context.memory_bytes
        except CompileError as error:
            # On a real card, XLA's tuner needs memory of its own.
            if self.has_devices and "RESOURCE_EXHAUSTED" in str(error):
                return False
            raise

    def chosen(self, ladder: Ladder) -> Rung:
        """With each `auto` setting as high as fits, or at its lowest."""
        allowed = automatic(ladder, self.settings)
        return (self.first_that_fits(allowed) or bottom(allowed)) if self.has_choice(ladder) else top(allowed)

    def has_choice(self, ladder: Ladder) -> bool:
        allowed = automatic(ladder, self.settings)
        return self.lane.rehearse is not None and top(allowed) != bottom(allowed)

    def first_that_fits(self, ladder: Ladder, most_scratch_bytes: int | None = None) -> Rung | None:
        """Arrays alone rule most rungs out with nothing compiled, and with a bound on the scratch they rule one in."""
        guess, room = _first(ladder, partial(self.fits, compiles=False)), self.context.memory_bytes
        if guess is None or room is None:
            return guess
        held = self.rehearse(guess, compiles=False).peak_bytes
        if (most_scratch_bytes is not None and with_margin(held + most_scratch_bytes) <= room) or self.fits(guess):
            return guess
        return _first(ladder, lambda rung: self.fits(rung, compiles=False) and self.fits(rung))


def _first(ladder: Ladder, fits: Callable[[Rung], bool]) -> Rung | None:
    """A later setting is lowered only if the earlier ones are not enough, and then by as little as will do."""
    if fits(top(ladder)):
        return top(ladder)
    if not fits(rung := bottom(ladder)):
        return None
    for name, values in reversed(ladder.items()):
        rung[name] = next((value for value in values[:-1] if fits(rung | {name: value})), values[-1])
    return rung
