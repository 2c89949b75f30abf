"""Asks each vendor's probe in turn."""

from collections.abc import Mapping

from ...base.programs import ProbeError
from ..catalog import completed
from ..device import Device, Vendor
from . import amd, ascend, intel, nvidia
from .masks import MASKS, hides_all

TIMEOUT_SECONDS = 20

_PROBES = {Vendor.NVIDIA: nvidia.probe, Vendor.AMD: amd.probe, Vendor.INTEL: intel.probe, Vendor.HUAWEI: ascend.probe}


def probe_vendor(vendor: Vendor, environment: Mapping[str, str], timeout: float = TIMEOUT_SECONDS) -> list[Device]:
    if hides_all(environment.get(MASKS[vendor])):
        return []
    try:
        return [completed(device) for device in _PROBES[vendor](environment, timeout)]
    except ProbeError as error:
        raise ProbeError(
            f"cannot tell which GPUs are here: {str(error).rstrip('.')}. "
            f"Repair that, or set {MASKS[vendor]}= (empty) to use no {vendor} card."
        ) from None


def probe(environment: Mapping[str, str], timeout: float = TIMEOUT_SECONDS) -> tuple[Device, ...]:
    """Once cards are found, a later vendor's broken tool is left to `doctor`, as shared images carry every vendor's."""
    found: list[Device] = []
    for vendor in Vendor:
        try:
            found += probe_vendor(vendor, environment, timeout)
        except ProbeError:
            if not found:
                raise
    return tuple(found)
