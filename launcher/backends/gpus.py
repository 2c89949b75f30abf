"""Owning a card, or a share of one. The locks hold against all of this user's runs on the machine."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import IO

from ..base.files import private_folder, try_lock
from ..hardware.device import Device
from ..hardware.target import GpuRequest
from .claims import is_locked

# For processes that use the same cards and have different /tmp folders, as containers do.
_FOLDER_VARIABLE = "LAUNCH_GPU_LOCKS"

type Locks = list[IO[bytes]]


def claim_gpus(request: GpuRequest, devices: Sequence[Device]) -> dict[Device, Locks] | None:
    """Locks as many cards as were asked for, or none. Shares fill one card before they begin the next."""
    folder = Path(named) if (named := os.environ.get(_FOLDER_VARIABLE)) else private_folder("launch-gpus")
    folder.mkdir(parents=True, exist_ok=True)
    claimed: dict[Device, Locks] = {}
    for device in request.matching(devices):
        if locks := _claim(folder, Path(str(device.uuid)).name, request.share):
            claimed[device] = locks
            if len(claimed) == request.count:
                return claimed
    for locks in claimed.values():
        for lock in locks:
            lock.close()
    return None


def _claim(folder: Path, card: str, share: float) -> Locks:
    """The owner of a whole card has its lock alone. Others share it, and each holds a file named by its share."""
    path = folder / f"{card}.lock"
    path.touch()
    if (card_lock := try_lock(path, shared=share < 1)) is None:
        return []
    if share == 1:
        return [card_lock]
    shares = folder / f"{card}.shares"
    shares.mkdir(exist_ok=True)
    with try_lock(folder / f"{card}.counting", wait=True) or nullcontext():
        taken = sum(float(held.name.partition("-")[0]) for held in shares.iterdir() if is_locked(held))
        if round(taken + share, 6) <= 1:
            return [card_lock, next(filter(None, (try_lock(shares / f"{share}-{number}") for number in count())))]
    card_lock.close()
    return []
