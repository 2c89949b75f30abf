"""Masks: the environment variables, such as CUDA_VISIBLE_DEVICES, that hide cards from a process."""

from collections.abc import Sequence
from dataclasses import replace

from ...base.programs import ProbeError
from ..device import Device, Vendor

MASKS = {
    Vendor.NVIDIA: "CUDA_VISIBLE_DEVICES",
    Vendor.AMD: "ROCR_VISIBLE_DEVICES",
    Vendor.INTEL: "ZE_AFFINITY_MASK",
    Vendor.HUAWEI: "ASCEND_RT_VISIBLE_DEVICES",
}
# HIP takes the first of these that is set, as indices into what ROCR_VISIBLE_DEVICES left.
HIP_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def hides_all(mask: str | None) -> bool:
    return mask is not None and mask.strip() in ("", "-1")


def visible(devices: Sequence[Device], mask: str | None) -> tuple[Device, ...]:
    """Applies a mask as CUDA does: in its order, by index or UUID prefix, up to the first entry that names no card."""
    if mask is None:
        return tuple(devices)
    chosen: dict[str | None, Device] = {}
    for entry in map(str.strip, mask.split(",")):
        matches = [device for device in devices if entry in (device.selector, device.uuid)]
        if not matches and entry.startswith(("GPU-", "MIG-")):
            matches = [device for device in devices if str(device.uuid).startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0].uuid in chosen:
            raise ProbeError(f"the mask {mask} names one card twice")
        chosen[matches[0].uuid] = replace(matches[0], selector=entry)
    return tuple(chosen.values())


def masks_for(cards: Sequence[Device]) -> dict[str, str]:
    """The variables that show a process these cards and no others. An empty CUDA mask hides AMD's cards too."""
    if not cards:
        return {MASKS[Vendor.NVIDIA]: ""}
    # The indices are nvidia-smi's, and CUDA's default order can differ.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if cards[0].vendor == Vendor.NVIDIA else {}
    return {MASKS[cards[0].vendor]: ",".join(str(card.selector) for card in cards), **order}
