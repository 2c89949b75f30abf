"""Writes the values that a lane logs, as JSON lines for `launch report` and as events for TensorBoard."""

import json
import math
import sys
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from ..base.secrets import hide_in_childs_text
from ..protocol import CURVES_FILE, TENSORBOARD_FOLDER


class _TorchHider:
    """An import finder that tells the thread which made it that PyTorch is not installed."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch" and threading.current_thread() is self._thread:
            raise ModuleNotFoundError(name=name)


class CurveWriter:
    """A lane's `Context.log`. Values that are not finite are left out."""

    def __init__(self, output: Path) -> None:
        self._output = output

    @cached_property
    def _events(self) -> Any:
        # tensorboardX would import PyTorch wherever that is installed, for a type annotation. That takes seconds.
        sys.meta_path.insert(0, hider := _TorchHider())
        try:
            # Optional and slow to import, so a lane that logs nothing never loads it.
            from tensorboardX.writer import SummaryWriter
        except ImportError:
            print("note: TensorBoard gets no events. Run `pip install tensorboardX`.", file=sys.stderr)
            return None
        finally:
            sys.meta_path.remove(hider)
        return SummaryWriter(str(self._output / TENSORBOARD_FOLDER), flush_secs=10)

    def __call__(self, step: int, **values: float) -> None:
        finite = {hide_in_childs_text(name): float(value) for name, value in values.items() if math.isfinite(value)}
        with (self._output / CURVES_FILE).open("a") as file:
            print(json.dumps({"step": int(step), **finite}), file=file)
        for name, value in finite.items() if self._events else ():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        # Reading `self._events` would create a writer only to close it.
        if events := vars(self).get("_events"):
            events.close()
