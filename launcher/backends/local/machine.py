"""Sharing this machine's CPUs, memory and GPUs among tasks."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

from ...base.files import try_lock
from ...base.frozen import frozen
from ...hardware import host
from ...hardware.device import Device
from ...hardware.target import GpuRequest
from ...spec.schema import Resources


@frozen
class Machine:
    """The whole machine, or a share of it. Shares are counted, and not enforced on the child."""

    cpus: int
    memory_mib: int

    @classmethod
    def here(cls) -> Self:
        return cls(host.cpu_count(), host.memory_mib())

    def share(self, resources: Resources, *, cpu_fallback: bool) -> "Machine":
        # Standing in for a GPU takes every core, unless the spec says otherwise.
        cpus = resources.cpus or (self.cpus if cpu_fallback else 1)
        return Machine(min(cpus, self.cpus), min(resources.memory.mib if resources.memory else 0, self.memory_mib))

    def fits(self, shares: Sequence["Machine"]) -> bool:
        return (
            sum(share.cpus for share in shares) <= self.cpus
            and sum(share.memory_mib for share in shares) <= self.memory_mib
        )


def claim_gpus(request: GpuRequest, devices: Sequence[Device]) -> dict[Device, IO[bytes]] | None:
    """Locks as many cards as were asked for, or none. The locks hold against all of this user's runs on the machine."""
    folder = Path(tempfile.gettempdir()) / f"launch-gpus-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    claimed = {}
    for device in request.matching(devices):
        if lock := try_lock(folder / f"{Path(str(device.uuid)).name}.lock"):
            claimed[device] = lock
            if len(claimed) == request.count:
                return claimed
    for lock in claimed.values():
        lock.close()
    return None
