"""Showing the latest values that a command has logged, as its progress."""

from contextlib import suppress
from pathlib import Path

from ..base.files import write_json
from ..protocol import CURVES_FILE, Progress
from ..store.curves import latest_values
from ..store.digests import stamp_of

SECONDS_BETWEEN_LOOKS = 1.0


class LiveCurves:
    """The worker reads the file, since it knows the secrets to hide, and every backend passes its progress on."""

    def __init__(self, folder: Path, progress_file: Path) -> None:
        self._path, self._progress_file = folder / CURVES_FILE, progress_file
        self._stamp: object = None

    def refresh(self) -> None:
        if (stamp := stamp_of(str(self._path))) != self._stamp:
            self._stamp = stamp
            # Neither an unreadable file nor a full disk is a reason to end the child.
            with suppress(OSError):
                if latest := latest_values(self._path):
                    step, values = latest
                    progress = Progress(label=f"step {step:.12g}", done=int(step), total=0, ends=None, values=values)
                    write_json(self._progress_file, progress)
