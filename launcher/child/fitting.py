"""Finding, on a lane's ladder, the settings that fit a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..hardware.memory import with_margin
from ..lane import Context, Lane
from .rehearsal import Counting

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

    def rehearse(self, rung: Rung, *, compiles: bool = True) -> Counting:
        assert self.lane.rehearse is not None
        rehearsal = Counting(self.context, self.devices, self.origin, compiles=compiles, has_devices=self.has_devices)
        self.lane.rehearse(replace(self.settings, **rung), rehearsal)
        return rehearsal

    def fits(self, rehearsal: Counting) -> bool:
        return self.context.memory_bytes is None or with_margin(rehearsal.peak_bytes) <= self.context.memory_bytes

    def first_that_fits(self, ladder: Ladder) -> Rung | None:
        """A later setting is lowered only if the earlier ones are not enough, and then by as little as will do."""

        def fits(rung: Rung) -> bool:
            return all(self.fits(self.rehearse(rung, compiles=compiles)) for compiles in (False, True))

        if self.context.memory_bytes is None or fits(top(ladder)):
            return top(ladder)
        if not fits(rung := bottom(ladder)):
            return None
        for name, values in reversed(ladder.items()):
            rung[name] = next((value for value in values[:-1] if fits(rung | {name: value})), values[-1])
        return rung
