"""What a child tells its worker about its use of memory and time."""

import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..base.files import write_json
from ..base.phases import phase_seconds
from ..hardware.memory import MIB
from ..protocol import Usage

_SECONDS_BETWEEN_REFRESHES = 2


class UsageFile:
    """Make it when the lane's turn begins. With no `path`, as on a node other than the first, nothing is written."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._usage = Usage(began=time.time())
        self._written_at = time.monotonic()

    def note_memory_settings(self, chosen: Usage) -> None:
        self._usage = replace(chosen, began=self._usage.began)
        self._write()

    def refresh(self) -> None:
        """Call it often, so that a task that is killed still leaves its phases up to shortly before."""
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_REFRESHES:
            with suppress(OSError):
                self._write()

    def close(self) -> None:
        # An error here must not hide the lane's own.
        with suppress(OSError, RuntimeError):
            self._usage = replace(self._usage, device_mib=_device_peak_mib())
        with suppress(OSError):
            self._write()

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if self._path:
            write_json(self._path, replace(self._usage, phases=phase_seconds()))


def _device_peak_mib() -> int | None:
    """The peak memory of the fullest device, or None if the lane never started JAX or it keeps no count."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is None or not bridge.backends_are_initialized():
        return None
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in bridge.local_devices()]
    return round(max(peaks) / MIB) or None
