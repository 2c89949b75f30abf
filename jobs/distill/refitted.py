"""The refit's results, which wait packed in host memory and are checkpointed by time."""

import time
from pathlib import Path

from launcher.lane import Context

from ..model.layers import LayerPath, layer_name
from ..outputs.files import UNFINISHED
from ..quant.matrix_files import load_packed, save_packed
from ..quant.packing import Packed
from ..runtime.checkpoint import checkpoint_interval
from ..runtime.overlap import WriteBehind
from .starts import Starts


class Refitted:
    """The matrices that are finished. Each is saved once, in a file of its own, while the devices go on."""

    def __init__(self, starts: Starts, checkpoint_seconds: float, context: Context) -> None:
        self.starts, self._context = starts, context
        self.matrices: dict[LayerPath, Packed] = {}
        self._saved: set[LayerPath] = set()
        # Saving takes no time from the devices.
        self._interval = checkpoint_interval(checkpoint_seconds, 0, context.notice_seconds)
        self._saved_at, self._writer = time.monotonic(), WriteBehind()

    def _file(self, path: LayerPath) -> Path:
        return self._context.output / UNFINISHED / f"refitted.{layer_name(path)}.safetensors"

    def load(self) -> None:
        """Reads what an earlier attempt saved."""
        self._saved = {path for path in self.starts if self._file(path).exists()}
        self.matrices = {
            path: load_packed(self._file(path), self.starts[path].format.as_stored) for path in self._saved
        }

    @property
    def is_complete(self) -> bool:
        return len(self.matrices) == len(self.starts)

    def as_starts(self) -> Starts:
        """Each matrix keeps the rotation and the format that it had."""
        return {path: start._replace(packed=self.matrices[path]) for path, start in self.starts.items()}

    def save_if_due(self) -> None:
        """Starts saving if the last checkpoint is old enough, or if this is the end, which training resumes from."""
        if self.is_complete or time.monotonic() - self._saved_at >= self._interval:
            self._start_saving()

    def save(self) -> None:
        """Returns when every finished matrix is on disk."""
        self._start_saving()
        self._writer.wait()

    def _start_saving(self) -> None:
        unsaved = [path for path in self.matrices if path not in self._saved]
        if unsaved and self._context.node.index == 0:
            self._writer.start(self._write, unsaved)
        self._saved, self._saved_at = set(self.matrices), time.monotonic()

    def _write(self, paths: list[LayerPath]) -> None:
        for path in paths:
            save_packed(self._file(path), self.matrices[path], self.starts[path].format.as_stored)
