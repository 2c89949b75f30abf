"""Searches a lane's ladder for the memory settings that fit a device.

A ladder lists, for each setting that changes memory but not the result, its values from the most memory to the least.
A candidate is tried by rehearsing it: going through the lane's work with shapes in place of arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

from ..base.frozen import frozen_kw_only
from ..hardware.memory import with_margin
from ..lane import Context, Lane, Origin
from .compiling_ahead import CompilerPool
from .rehearsal import CompileError, MeasuringRehearsal

AUTO = "auto"

type Ladder = dict[str, list[object]]
# One value for each setting of a ladder.
type MemorySettings = dict[str, object]


def ladder_of[Settings](lane: Lane[Settings], settings: Settings, too_large: Mapping[str, object]) -> Ladder:
    """The lane's ladder. After an attempt with the settings `too_large`, each starts one value lower if it can."""
    ladder = {name: list(values) for name, values in lane.ladder(settings).items()} if lane.ladder else {}
    for name, values in ladder.items():
        if name in too_large and too_large[name] in values:
            ladder[name] = values[values.index(too_large[name]) + 1 :] or values[-1:]
    return ladder


def highest(ladder: Ladder) -> MemorySettings:
    return {name: values[0] for name, values in ladder.items()}


def lowest(ladder: Ladder) -> MemorySettings:
    return {name: values[-1] for name, values in ladder.items()}


@frozen_kw_only
class LadderSearch:
    """Rehearses one lane with different memory settings, and remembers each rehearsal."""

    lane: Lane[Any]
    settings: Any
    context: Context
    # A function, so that JAX starts only if the lane asks for its devices.
    devices: Callable[[], Sequence[object]]
    origin: Origin = lambda _: None
    has_devices: bool = True
    # With a pool, the functions of a rehearsal are compiled side by side.
    pool: CompilerPool | None = None
    _rehearsals: dict[tuple[str, bool], MeasuringRehearsal] = field(default_factory=dict)
    _in_pool: set[str] = field(default_factory=set)

    def rehearse(self, memory_settings: MemorySettings, *, compiles: bool = True) -> MeasuringRehearsal:
        if (key := (repr(memory_settings), compiles)) not in self._rehearsals:
            # The first candidate usually fits, so its functions are compiled as soon as they are traced.
            if self.pool and (compiles or not self._rehearsals):
                self.start_compiling(memory_settings)
            if key not in self._rehearsals:
                self._rehearsals[key] = self._rehearsed(memory_settings, compiles=compiles)
        return self._rehearsals[key]

    def start_compiling(self, memory_settings: MemorySettings) -> None:
        """Traces the lane's functions, and hands each to the pool."""
        assert self.pool is not None
        if (name := repr(memory_settings)) not in self._in_pool:
            self._rehearsals[name, False] = self._rehearsed(
                memory_settings, compiles=False, on_traced=self.pool.compile
            )
            self._in_pool.add(name)

    def has_compiled(self, memory_settings: MemorySettings) -> bool:
        return (repr(memory_settings), True) in self._rehearsals

    def _rehearsed(self, memory_settings: MemorySettings, **options: Any) -> MeasuringRehearsal:
        assert self.lane.rehearse is not None
        rehearsal = MeasuringRehearsal(self.context, self.devices, self.origin, has_devices=self.has_devices, **options)
        self.lane.rehearse(replace(self.settings, **memory_settings), rehearsal)
        return rehearsal

    def fits(self, memory_settings: MemorySettings, *, compiles: bool = True) -> bool:
        if (available := self.context.memory_bytes) is None:
            return True
        try:
            return with_margin(self.rehearse(memory_settings, compiles=compiles).peak_bytes) <= available
        except CompileError as error:
            # On a real card, compiling can itself run out of memory, in XLA's autotuner.
            if self.has_devices and "RESOURCE_EXHAUSTED" in str(error):
                return False
            raise

    def choose(self, ladder: Ladder) -> MemorySettings:
        """Each `auto` setting as high as fits, or at its lowest if nothing fits. The others keep their first value."""
        allowed = self._only_auto(ladder)
        return (self.first_that_fits(allowed) or lowest(allowed)) if self.has_choice(ladder) else highest(allowed)

    def has_choice(self, ladder: Ladder) -> bool:
        """Whether `choose` has to rehearse."""
        allowed = self._only_auto(ladder)
        return self.lane.rehearse is not None and highest(allowed) != lowest(allowed)

    def first_that_fits(self, ladder: Ladder, max_scratch_bytes: int | None = None) -> MemorySettings | None:
        """The highest settings that fit, found with as little compiling as possible.

        Counting the arrays alone needs no compiling, and rules most candidates out. If the scratch memory is known to
        be at most `max_scratch_bytes`, it can also show that a candidate fits.
        """
        guess, available = _search(ladder, partial(self.fits, compiles=False)), self.context.memory_bytes
        if guess is None or available is None:
            return guess
        array_bytes = self.rehearse(guess, compiles=False).peak_bytes
        surely_fits = max_scratch_bytes is not None and with_margin(array_bytes + max_scratch_bytes) <= available
        if surely_fits or self.fits(guess):
            return guess
        return _search(ladder, lambda candidate: self.fits(candidate, compiles=False) and self.fits(candidate))

    def _only_auto(self, ladder: Ladder) -> Ladder:
        """The ladder, with each setting that the user has fixed cut down to its first value."""
        return {name: values if getattr(self.settings, name) == AUTO else values[:1] for name, values in ladder.items()}


def _search(ladder: Ladder, fits: Callable[[MemorySettings], bool]) -> MemorySettings | None:
    """Lowers a later setting only if lowering the earlier ones is not enough, and then as little as possible."""
    if fits(highest(ladder)):
        return highest(ladder)
    if not fits(best := lowest(ladder)):
        return None
    for name, values in reversed(ladder.items()):
        best[name] = next((value for value in values[:-1] if fits(best | {name: value})), values[-1])
    return best
