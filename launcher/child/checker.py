"""Rehearses lanes for `launch check`: `checker CALL...`. Each outcome is written beside its call, as `.out`."""

import json
import sys
import traceback
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..base.errors import BadValue
from ..base.files import write_json
from ..base.typed import structure, unstructure
from ..lane import Context, LaneError, Unknowable
from ..plugins import load_lane
from ..protocol import CheckCall, Outcome
from ..spec.schema import referenced_steps
from .absent_card import absent_devices
from .collector import spare_old_objects
from .fitting import AUTO, Fitting, bottom, ladder_of, top
from .rehearsal import CompileError


def _fitting(call: CheckCall) -> Fitting:
    def settings_of(step: str) -> Any:
        lane = call.lanes.get(step)
        return lane and structure(load_lane(lane).settings, call.settings[step], ("steps", step, "with"))

    def devices() -> Any:
        if call.card is None:
            return import_module("jax").devices()
        return absent_devices(call.card, call.device_count, call.cuda)

    context = Context(
        output=Path("/nonexistent"),
        shard=call.shard,
        parallel=call.parallel,
        attention=call.attention,
        kernels=call.kernels,
        memory_bytes=call.memory_bytes,
    )
    return Fitting(
        lane=load_lane(call.lanes[call.step]),
        settings=settings_of(call.step),
        context=context,
        devices=devices,
        has_devices=False,
        origin=lambda path: next(map(settings_of, referenced_steps(str(path))), None),
    )


def _rehearse(call: CheckCall) -> Outcome:
    fitting = _fitting(call)
    ladder = ladder_of(fitting.lane, fitting.settings, {})
    if call.known_scratch_bytes is not None:
        found = fitting.first_that_fits(ladder, call.known_scratch_bytes)
        return Outcome(remedy=found and _changes(found, top(ladder)))
    rung = fitting.chosen(ladder)
    rehearsal = fitting.rehearse(rung)
    outcome = Outcome(
        peak_bytes=rehearsal.peak_bytes,
        peak_step=rehearsal.peak_step,
        flops=rehearsal.flops,
        host_bytes=rehearsal.host_bytes,
        disk_bytes=rehearsal.disk_bytes,
        chosen={name: value for name, value in rung.items() if getattr(fitting.settings, name) == AUTO},
    )
    if fitting.fits(rung):
        return outcome
    found = fitting.first_that_fits(ladder)
    held, least = (fitting.rehearse(each, compiles=False).peak_bytes for each in (rung, bottom(ladder)))
    return replace(outcome, held_bytes=held, least_bytes=least, remedy=found and _changes(found, top(ladder)))


def _changes(rung: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in rung.items() if value != given[name]}


def check(call: CheckCall) -> Outcome:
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
        write_json(path.with_suffix(".out"), unstructure(check(structure(CheckCall, json.loads(path.read_bytes())))))
