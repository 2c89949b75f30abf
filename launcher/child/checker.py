"""Rehearses lanes for `launch check`: `python -m launcher.child.checker CALL...`.

Each CALL is a file that holds a `CheckCall`. Its `Outcome` is written beside it, with the suffix `.out`.
"""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ..base.errors import BadValue
from ..base.files import read_json, write_json
from ..lane import LaneError, Unknowable
from ..plugins import load_lane
from ..protocol import CheckCall, Outcome
from ..spec.schema import referenced_steps
from .absent_card import absent_devices
from .collector import spare_old_objects
from .ladder import AUTO, LadderSearch, MemorySettings, highest, ladder_of, lowest
from .rehearsal import CompileError
from .settings import restore_settings


def _ladder_search(call: CheckCall) -> LadderSearch:
    def settings_of(step: str) -> object:
        lane = call.lanes.get(step)
        return lane and restore_settings(load_lane(lane).settings, call.settings[step], ("steps", step, "with"))

    def devices() -> Sequence[object]:
        # JAX is imported only now, after the lane has imported its own libraries.
        return absent_devices(call.card, call.device_count, call.cuda) if call.card else import_module("jax").devices()

    return LadderSearch(
        lane=load_lane(call.lanes[call.step]),
        settings=settings_of(call.step),
        context=call.context(Path("/nonexistent")),
        devices=devices,
        has_devices=False,
        origin=lambda path: next(map(settings_of, referenced_steps(str(path))), None),
    )


def _rehearse(call: CheckCall) -> Outcome:
    search = _ladder_search(call)
    ladder = ladder_of(search.lane, search.settings, {})
    if call.known_scratch_bytes is not None:
        lowered = search.first_that_fits(ladder, call.known_scratch_bytes)
        return Outcome(remedy=lowered and _changes(lowered, highest(ladder)))
    memory_settings = search.choose(ladder)
    rehearsal = search.rehearse(memory_settings)
    outcome = Outcome(
        peak_bytes=rehearsal.peak_bytes,
        peak_function=rehearsal.peak_function,
        flops=rehearsal.flops,
        host_bytes=rehearsal.host_bytes,
        disk_bytes=rehearsal.disk_bytes,
        chosen={name: value for name, value in memory_settings.items() if getattr(search.settings, name) == AUTO},
    )
    if search.fits(memory_settings):
        return outcome
    lowered = search.first_that_fits(ladder)
    held, least = (
        search.rehearse(settings, compiles=False).peak_bytes for settings in (memory_settings, lowest(ladder))
    )
    return replace(outcome, held_bytes=held, least_bytes=least, remedy=lowered and _changes(lowered, highest(ladder)))


def _changes(lowered: MemorySettings, current: MemorySettings) -> MemorySettings:
    return {name: value for name, value in lowered.items() if value != current[name]}


def check(call: CheckCall) -> Outcome:
    """Rehearses one step. Every failure becomes an `Outcome`, so that the remaining calls still run."""
    try:
        return _rehearse(call)
    except Unknowable as reason:
        return Outcome(unknown=str(reason))
    except LaneError as error:
        return Outcome(error=f"{error.key}: {error}" if error.key else str(error), is_lasting=False)
    except BadValue as error:
        return Outcome(error=str(error), is_lasting=False)
    except CompileError as error:
        traceback.print_exc()
        return Outcome(error=str(error))
    except Exception as error:
        traceback.print_exc()
        return Outcome(error=f"its rehearsal raised {type(error).__name__}: {error}", is_lasting=False)


if __name__ == "__main__":
    spare_old_objects()
    for path in map(Path, sys.argv[1:]):
        write_json(path.with_suffix(".out"), check(read_json(CheckCall, path)))
