"""Runs one lane. The rewrites are already waiting in `hooks`, so nothing here imports JAX or lalamo."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from ..errors import BadValue
from ..lane import Context, LaneError
from ..plugins import load_lane
from ..store.files import write_json
from ..typed import structure, unstructure
from .protocol import METRICS_FILE, WARNINGS_FILE, LaneCall, Progress

_SECONDS_BETWEEN_WRITES = 0.2


class _ProgressFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._label: str | None = None
        self._written = 0.0
        self._first_done = 0
        self._baseline: tuple[float, int] | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        now, ends = time.time(), None
        if label != self._label:
            self._label, self._first_done, self._baseline, self._written = label, done, None, 0.0
        elif self._baseline is None and done > self._first_done:
            # The first step includes compilation, so the rate is measured from its end.
            self._baseline = now, done
        elif self._baseline is not None and total and done > self._baseline[1]:
            since, done_then = self._baseline
            ends = now + (now - since) / (done - done_then) * (total - done)
        if now - self._written >= _SECONDS_BETWEEN_WRITES or done == total:
            write_json(self._path, unstructure(Progress(label=label, done=int(done), total=int(total), ends=ends)))
            self._written = now


def run_lane(call: LaneCall) -> int:
    output = Path(call.output)

    def warn(message: str) -> None:
        print(f"warning: {message}", file=sys.stderr)
        with (output / WARNINGS_FILE).open("a") as file:
            print(" ".join(message.split()), file=file)

    context = Context(
        output=output,
        shard=call.shard,
        node=call.node,
        parallel=call.parallel,
        attention=call.attention,
        attempt=call.attempt,
        progress=_ProgressFile(Path(call.progress_file)),
        warn=warn,
    )
    if call.node.index > 0:
        context = replace(context, progress=lambda *_: None, warn=lambda _: None)
    lane, key = load_lane(call.lane), ("steps", call.step, "with")
    try:
        settings = structure(lane.settings, call.settings, key)
        if call.merges:
            assert lane.merge is not None
            metrics = lane.merge(settings, [Path(folder) for folder in call.merges], context)
        else:
            metrics = lane.run(settings, context)
    except LaneError as error:
        print(f"error: {BadValue((*key, error.key) if error.key else key[:2], str(error))}", file=sys.stderr)
        return 1
    except BadValue as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if call.node.index == 0:
        (output / METRICS_FILE).write_text(json.dumps(dict(metrics or {}), default=float))
    return 0


if __name__ == "__main__":
    sys.exit(run_lane(structure(LaneCall, json.loads(Path(sys.argv[1]).read_bytes()))))
