"""Runs one lane: `python -m launcher.child CALL`, where CALL is a file that holds a `LaneCall`.

This module does not import JAX or lalamo. The lane does, and `hooks` applies the rewrites at that moment.
"""

import json
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..base.errors import BadValue
from ..base.files import read_json, write_json
from ..base.phases import COMPILE, phase
from ..base.secrets import declare, hide_in_childs_text
from ..lane import Context, Lane, LaneError, Metrics
from ..plugins import load_lane
from ..protocol import METRICS_FILE, WARNINGS_FILE, LaneCall, Progress, Usage
from .collector import spare_old_objects
from .compiling_ahead import CompilerPool, can_compile_ahead
from .curves import CurveWriter
from .ladder import AUTO, LadderSearch, ladder_of, lowest
from .settings import filled_settings
from .timing import time_imports_and_compilation
from .usage import UsageFile

_SECONDS_BETWEEN_WRITES = 0.2


class _ProgressFile:
    """A lane's `Context.progress`. Writes the progress and its expected end to a file, a few times a second."""

    def __init__(self, path: Path, usage_file: UsageFile) -> None:
        self._path, self._usage_file = path, usage_file
        self._label: str | None = None
        self._written_at = 0.0
        self._first_done = 0
        self._baseline: tuple[float, int] | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        now, ends = time.time(), None
        if label != self._label:
            self._label, self._first_done, self._baseline, self._written_at = label, done, None, 0.0
        elif self._baseline is None and done > self._first_done:
            # The first item's time includes compilation, so the rate is measured from when it ends.
            self._baseline = now, done
        elif self._baseline is not None and total and done > self._baseline[1]:
            since, done_then = self._baseline
            ends = now + (now - since) / (done - done_then) * (total - done)
        if now - self._written_at >= _SECONDS_BETWEEN_WRITES or done == total:
            shown = hide_in_childs_text(str(label))
            write_json(self._path, Progress(label=shown, done=int(done), total=int(total), ends=ends))
            self._written_at = now
            self._usage_file.refresh()


def _fit_to_memory(search: LadderSearch, context: Context, call: LaneCall) -> Usage:
    """A record of the value, from the lane's ladder, that each memory setting gets."""
    ladder = ladder_of(search.lane, settings := search.settings, call.too_large)
    if has_choice := search.has_choice(ladder):
        context.progress("fitting the memory", 0, 0)
    with phase(COMPILE) if has_choice else nullcontext():
        memory_settings = search.choose(ladder)
    described = ", ".join(f"{name}={value}" for name, value in memory_settings.items())
    if call.too_large:
        context.warn(f"it ran out of memory, and went on with {described}.")
    elif any(getattr(settings, name) == AUTO for name in memory_settings):
        print(f"chose {described}")
    return Usage(memory_settings=memory_settings, can_lower=memory_settings != lowest(ladder))


def _run_fitted(lane: Lane[Any], settings: Any, context: Context, call: LaneCall, usage_file: UsageFile) -> Metrics:
    """Runs the lane with memory settings that fit."""
    # On several nodes, all must compile their programs in one order.
    pool = CompilerPool() if lane.rehearse and call.node.count == 1 and can_compile_ahead() else None
    search = LadderSearch(
        lane=lane,
        settings=settings,
        context=context,
        # JAX is imported only if a rehearsal asks for the devices: a lane need not use it at all.
        devices=lambda: import_module("jax").devices(),
        pool=pool,
    )
    try:
        usage_file.note_memory_settings(usage := _fit_to_memory(search, context, call))
        if pool and not search.has_compiled(usage.memory_settings):
            silent = replace(search, context=replace(call.context(context.output), warn=lambda _: None))
            rehearse = partial(silent.start_compiling, usage.memory_settings)
            context = replace(context, compile_ahead=partial(pool.rehearse_in_background, rehearse))
        return lane.run(replace(settings, **usage.memory_settings), context)
    finally:
        if pool:
            pool.close()


def run_lane(call: LaneCall) -> int:
    """Runs the lane, or merges its shards, and returns the exit status. Only the first node writes results."""
    output, is_first_node = Path(call.output), call.node.index == 0
    declare(call.secrets)
    usage_file = UsageFile(Path(call.usage_file) if is_first_node and call.usage_file else None)

    def warn(message: str) -> None:
        print(f"warning: {message}", file=sys.stderr)
        with (output / WARNINGS_FILE).open("a", encoding="utf-8", errors="replace") as file:
            print(" ".join(hide_in_childs_text(message).split()), file=file)

    context = replace(call.context(output), node=call.node, attempt=call.attempt, warn=lambda _: None)
    curves = CurveWriter(output)
    if is_first_node:
        progress = _ProgressFile(Path(call.progress_file), usage_file)
        context = replace(context, progress=progress, warn=warn, log=curves)
    lane, key = load_lane(call.lane), ("steps", call.step, "with")
    try:
        with filled_settings(lane.settings, call.settings, call.folders, key) as settings:
            if call.merges:
                assert lane.merge is not None
                metrics = lane.merge(settings, [Path(folder) for folder in call.merges], context)
            else:
                metrics = _run_fitted(lane, settings, context, call, usage_file)
    except LaneError as error:
        print(f"error: {BadValue((*key, error.key) if error.key else key[:2], str(error))}", file=sys.stderr)
        return 1
    except BadValue as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        curves.close()
        usage_file.close()
    if is_first_node:
        (output / METRICS_FILE).write_text(json.dumps(dict(metrics or {}), default=float))
    return 0


if __name__ == "__main__":
    spare_old_objects()
    lane_call = read_json(LaneCall, Path(sys.argv[1]))
    time_imports_and_compilation()
    sys.exit(run_lane(lane_call))
