"""Asks each vendor's probe in turn."""

from collections.abc import Mapping

from ...base.programs import ProbeError
from ..catalog import with_catalog_facts
from ..device import Device, Vendor
from . import amd, ascend, intel, nvidia
from .masks import MASKS, hides_all

TIMEOUT_SECONDS = 20

_PROBES = {Vendor.NVIDIA: nvidia.probe, Vendor.AMD: amd.probe, Vendor.INTEL: intel.probe, Vendor.HUAWEI: ascend.probe}


def probe_vendor(vendor: Vendor, environment: Mapping[str, str], timeout: float = TIMEOUT_SECONDS) -> list[Device]:
    if hides_all(environment.get(MASKS[vendor])):
        return []
    try:
        return [with_catalog_facts(device) for device in _PROBES[vendor](environment, timeout)]
    except ProbeError as error:
        raise ProbeError(
            f"cannot tell which GPUs are here: {str(error).rstrip('.')}. "
            f"Repair that, or set {MASKS[vendor]}= (empty) to use no {vendor} card."
        ) from None


def probe(environment: Mapping[str, str], timeout: float = TIMEOUT_SECONDS) -> tuple[Device, ...]:
    """The visible cards of all vendors.

    Once some cards are found, the failure of a later vendor's tool is left for `launch doctor` to report, because
    shared images carry every vendor's tools.
    """
    devices: list[Device] = []
    for vendor in Vendor:
        try:
            devices += probe_vendor(vendor, environment, timeout)
        except ProbeError:
            if not devices:
                raise
    return tuple(devices)
