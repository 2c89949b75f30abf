"""How busy a task's cards are, by NVML's count of the time in which a kernel was running."""

# pynvml has no annotations.
# mypy: allow-untyped-calls

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..hardware.device import Device, Vendor

_SAMPLE_SECONDS = 0.1
# A call into a stuck driver never returns, so the thread is left behind after this long.
_LONGEST_WAIT = 1


class Utilization:
    """The mean over the cards, and over all the time spent in `sampling`. NVML has no such count for a MIG slice."""

    def __init__(self, cards: Sequence[Device]) -> None:
        has_count = os.environ.get("LAUNCH_NVML") != "0" and all(
            card.vendor == Vendor.NVIDIA and card.uuid and not card.mig for card in cards
        )
        self._uuids = [card.uuid for card in cards] if has_count else []
        self._percent_sum = self._samples = 0

    @property
    def share(self) -> float | None:
        """From 0 to 1, or None without a sample."""
        return self._percent_sum / self._samples / 100 if self._samples else None

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Enter it once the child has started: it runs a thread, and forking beside one is not safe."""
        if not self._uuids:
            yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=self._sample_until, args=(ended,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join(_LONGEST_WAIT)

    def _sample_until(self, ended: threading.Event) -> None:
        # A very short task does not wait for NVML to load.
        if ended.wait(_SAMPLE_SECONDS):
            return
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in self._uuids]
                while not ended.wait(_SAMPLE_SECONDS):
                    self._percent_sum += sum(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in handles)
                    self._samples += len(handles)
            finally:
                pynvml.nvmlShutdown()
